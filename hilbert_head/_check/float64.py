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


def _clipped(x: np.ndarray, limit: np.ndarray | float) -> np.ndarray:
    return x * limit / np.maximum(norms(x), limit)


def _by_row_rms(
    grads: Sequence[np.ndarray], copies: np.ndarray, relative_eps: float
) -> Iterator[np.ndarray]:
    mean_square = np.zeros((len(copies), 1))
    for step, grad in enumerate(grads, 1):
        n = norms(grad)
        occurrence = np.exp(copies @ (n * np.log(n)) / (copies @ n))
        weight = (1 - copies @ n / copies.sum() / occurrence) ** 2
        newest = (1 - weight) * n**2 + weight * n * occurrence
        is_spike = step > 1 and copies @ newest > 16 * copies @ mean_square
        counted = 16 * mean_square if is_spike else newest
        share = 0.001 / (1 - 0.999**step)
        mean_square = mean_square + share * (counted - mean_square)
        used = newest if is_spike else mean_square
        floored = used + relative_eps**2 * copies @ used / copies.sum()
        yield 0.87 * grad / np.sqrt(np.maximum(floored, share * n**2))


def _momenta(grads: Sequence[np.ndarray], copies: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """The momentum at a decay of 0.95, and what each step added to it."""
    momentum = np.zeros(grads[0].shape)
    for step, grad in enumerate(grads, 1):
        added = 0.05 * grad.astype(np.float64)
        new, held = (np.sqrt(copies @ norms(x) ** 2 / copies.sum()) for x in (added, momentum))
        if step > 1 and new > 4 * held:
            added = _clipped(added * 4 * held / new, 4 * np.maximum(norms(momentum), held))
        momentum = 0.95 * momentum + added
        yield momentum, added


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
            shift = max(0.2 / len(r), 1e-5) * values.sum()
            gains = (values + shift) ** -0.5
            scale = min(np.sqrt(values.sum() / (values @ gains**2)), 3.5 * np.sqrt(shift))
            p = vectors * gains @ vectors.T * scale
        found.append(x @ p)
    return found


def paced(whitened: Sequence[np.ndarray], copies: np.ndarray, carry: bool) -> Iterator[np.ndarray]:
    """The updates at a learning rate of 1, with `center=True`."""
    debt, (clip, beta) = np.zeros(()), (1, 0.4) if carry else (8, 0)
    for x in whitened:
        update = _clipped((1 - beta) * (x + debt), clip)
        debt = carry * _clipped(x + debt - update, 32 * clip)
        yield -np.sqrt(x.shape[1]) * _centred(update, copies)


def rownorm(grads: Sequence[np.ndarray], copies: np.ndarray) -> Iterator[np.ndarray]:
    """The updates at a learning rate of 1, with `center=True`."""
    for step, (x, _) in enumerate(_momenta(grads, copies), 1):
        yield -_centred(x / (norms(x) + 1e-8 * (1 - 0.95**step)), copies)


def sinkhorn(grads: Sequence[np.ndarray], copies: np.ndarray) -> Iterator[np.ndarray]:
    """The updates at a learning rate of 1, with no row masked."""
    for momentum, added in _momenta(grads, copies):
        x = 0.95 * momentum + added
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
