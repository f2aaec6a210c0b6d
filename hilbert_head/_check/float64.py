"""Bursty gradients, and what each optimizer should make of them, in plain float64 NumPy.

A float64 run of a large head would take far longer than the device's. So the head that is checked
repeats a few thousand distinct rows, and `copies` says how often each of them occurs.
"""

from collections.abc import Iterator, Sequence

import numpy as np

_TOKENS = 256  # In a batch.


def gradients(height: int, width: int, steps: int) -> list[np.ndarray]:
    """Float32 gradients of a softmax head on Zipf-distributed tokens.

    As in a real model, the hidden states share a large mean, and most tokens are absent from a
    batch. Two rows are opposite and end in a burst, which takes an update to its bound.
    """
    rng = np.random.default_rng(0)
    frequency = 1 / np.arange(1, height + 1)
    frequency /= frequency.sum()
    mean, spread = rng.normal(size=width), np.arange(1, width + 1) ** -0.5
    found = []
    for _ in range(steps):
        hidden = mean + 4 * spread * rng.normal(size=(_TOKENS, width))
        error = frequency * rng.lognormal(0, 1, (_TOKENS, height))
        error[np.arange(_TOKENS), rng.choice(height, _TOKENS, p=frequency)] -= 1
        found.append((error.T @ hidden / _TOKENS).astype(np.float32))
    found[-1][0] = 100 * rng.normal(size=width)
    for grad in found:
        grad[1] = -grad[0]
    return found


def norms(x: np.ndarray) -> np.ndarray:
    return np.linalg.norm(x.astype(np.float64), axis=1, keepdims=True)


def diameter(x: np.ndarray) -> float:
    x = x.astype(np.float64)
    squares = norms(x) ** 2
    return float(np.sqrt(np.maximum(squares + squares.T - 2 * x @ x.T, 0).max()))


def _centred(x: np.ndarray, copies: np.ndarray) -> np.ndarray:
    return x - copies @ x / copies.sum()


def _clipped(x: np.ndarray, limit: float) -> np.ndarray:
    return x * limit / np.maximum(norms(x), limit)


def _by_row_rms(
    inputs: Sequence[np.ndarray], copies: np.ndarray, relative_eps: float
) -> Iterator[np.ndarray]:
    mean_square = np.zeros(())
    for step, x in enumerate(inputs, 1):
        mean_square = 0.999 * mean_square + 0.001 * norms(x) ** 2
        floor = relative_eps**2 * copies @ mean_square / copies.sum()
        yield x / np.sqrt((mean_square + floor) / (1 - 0.999**step))


def _momenta(grads: Sequence[np.ndarray], beta: float) -> Iterator[np.ndarray]:
    momentum = np.zeros(())
    for step, grad in enumerate(grads, 1):
        momentum = beta * momentum + (1 - beta) * grad.astype(np.float64)
        yield momentum / (1 - beta**step)


def whitened(
    grads: Sequence[np.ndarray], copies: np.ndarray, relative_eps: float = 0
) -> list[np.ndarray]:
    """The stages of `paced` before its clip."""
    r, p, found = np.zeros(()), np.zeros(()), []
    for step, x in enumerate(_by_row_rms(grads, copies, relative_eps), 1):
        if step <= 8 or step % 8 == 0:
            newest = x.T * copies @ x
            r = 0.8 * r + 0.2 * newest / newest.trace()
            values, vectors = np.linalg.eigh(r)
            gains = (values + max(0.1 / len(r), 1e-5) * values.sum()) ** -0.5
            p = vectors * gains @ vectors.T * np.sqrt(values.sum() / (values @ gains**2))
        found.append(x @ p)
    return found


def paced(whitened: Sequence[np.ndarray], copies: np.ndarray, carry: bool) -> Iterator[np.ndarray]:
    """The updates at a learning rate of 1."""
    debt, clip = np.zeros(()), 1 if carry else 8
    for x in whitened:
        update = _clipped(x + debt, clip)
        debt = carry * _clipped(x + debt - update, 32 * clip)
        yield -np.sqrt(x.shape[1]) * _centred(update, copies)


def rownorm(grads: Sequence[np.ndarray], copies: np.ndarray) -> Iterator[np.ndarray]:
    """The updates at a learning rate of 1."""
    for momentum in _momenta(grads, 0.95):
        x = _centred(momentum, copies)
        yield -_centred(x / (norms(x) + 1e-8), copies)


def sinkhorn(grads: Sequence[np.ndarray], copies: np.ndarray) -> Iterator[np.ndarray]:
    """The updates at a learning rate of 1, with no row masked."""
    momentum = np.zeros(())
    for grad in grads:
        momentum = 0.95 * momentum + 0.05 * grad.astype(np.float64)
        x = 0.95 * momentum + 0.05 * grad
        for _ in range(5):
            x = x / norms(x)
            x = x / np.sqrt(copies @ x**2)
        yield -0.18 * np.sqrt(x.shape[1]) * x / norms(x)


def newton_schulz(grads: Sequence[np.ndarray], copies: np.ndarray) -> Iterator[np.ndarray]:
    for x in (grad.astype(np.float64) for grad in grads):
        values, vectors = np.linalg.eigh(x.T * copies @ x)
        gains = np.full_like(values, values.sum() ** -0.5)
        for _ in range(5):
            squares = values * gains**2
            gains *= 3.4445 - 4.7750 * squares + 2.0315 * squares**2
        yield x @ (vectors * gains @ vectors.T)
