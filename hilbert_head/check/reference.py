"""What the library should compute, in plain float64 NumPy, with the tokens on the first axis.

It shares no code with the library, and takes another route wherever there is one. A float64 run of
a large head would take far longer than the device's, so such a head repeats a few thousand distinct
rows, and `copies` says how often each of them occurs.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

Matrix: TypeAlias = np.ndarray
Copies: TypeAlias = np.ndarray | None
_TINY = 1e-300


def wide(x: Any) -> Matrix:
    return np.asarray(x).astype(np.float64)


def lengths(x: Matrix) -> Matrix:
    return np.linalg.norm(wide(x), axis=1, keepdims=True)


def _mean(x: Matrix, copies: Copies) -> Matrix:
    return np.average(x, axis=0, weights=copies)


def _gram(x: Matrix, copies: Copies) -> Matrix:
    """XᵀX over all tokens."""
    return (x.T if copies is None else x.T * copies) @ x


def centre(x: Matrix, copies: Copies = None) -> Matrix:
    return wide(x) - _mean(wide(x), copies)


def unit(x: Matrix, eps: float = 0.0) -> Matrix:
    return wide(x) / np.maximum(lengths(x) + eps, _TINY)


def cut(x: Matrix, length: Matrix | float) -> Matrix:
    return x * np.minimum(1, length / np.maximum(lengths(x), _TINY))


def diameter(x: Matrix) -> float:
    x = wide(x) - wide(x)[0]
    squares = lengths(x) ** 2
    return float(np.sqrt((squares + squares.T - 2 * x @ x.T).max()))


def newton_schulz(x: Matrix, steps: int = 5, copies: Copies = None) -> Matrix:
    weights = np.ones((len(x), 1)) if copies is None else np.sqrt(copies)[:, None]
    u, s, vt = np.linalg.svd(weights * x, full_matrices=False)
    s = s / np.linalg.norm(s)
    for _ in range(steps):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s) @ vt / weights


def _with_fisher_information(grad: Matrix, copies: Copies) -> Matrix:
    """Each row's squared norm, blended with its norm times that of one occurrence."""
    n = lengths(grad)
    tokens = len(n) if copies is None else copies.sum()

    def total(x: Matrix) -> Matrix:
        return tokens * _mean(x, copies)

    cap = total(n) / 16
    for _ in range(2):
        cap = total(n * (n <= cap)) / np.maximum(16 - total(n > cap), 1)
    capped = np.minimum(n, np.maximum(cap, 1e-15 * n.max()))
    mean = _mean(capped, copies)
    occurrence = np.exp(_mean(capped * np.log(capped + _TINY), copies) / mean)

    sample = np.arange(int(tokens))
    if len(sample) >= 8192:  # The first eight tokens of up to 256 equal stretches.
        runs = min(len(sample) // 128, 256)
        sample = sample[: len(sample) // runs * runs].reshape(runs, -1)[:, :8].ravel()
    sample %= len(n)
    sides = np.sign(wide(grad)[sample] @ unit(grad[sample]).sum(axis=0))[:, None]
    groups = capped < mean / 2, (mean / 2 <= capped) & (capped < occurrence / 4)
    agreement = max(abs(x.sum()) / (abs(x).sum() + 2) for x in (sides[y[sample]] for y in groups))
    share = (np.interp(agreement, [0.75, 0.9], [0, 1]) * (1 - mean / occurrence)) ** 2
    return n**2 + share * n * (occurrence * np.maximum(n / (capped + _TINY), 1) - n)


def row_rms(
    grads: Sequence[Matrix],
    beta: float = 0.999,
    relative_eps: float = 0,
    fisher: bool = False,
    mean_square: Matrix | float = 0,
    steps: int = 0,
    copies: Copies = None,
) -> Iterator[Matrix]:
    """This keeps the sum of the weights, where the library keeps a bias-corrected root.

    It starts as if `steps` earlier gradients had left this `mean_square`.
    """
    weights = np.sum(beta ** np.arange(steps))
    total = np.full((len(grads[0]), 1), weights * mean_square)
    trusted = steps > 1  # Whether a second gradient has been compared with the first.
    for grad in grads:
        n, before = lengths(grad), total / (weights or 1)
        newest = _with_fisher_information(grad, copies) if fisher and n.any() else n**2
        new, old = _mean(newest, copies).item(), _mean(before, copies).item()
        restarts = old == 0 or (not trusted and 0 < 4**2 * new < old)
        trusted |= new > 0 and old > 0
        total = weights * newest if restarts else total
        weights = beta * weights + 1
        limit = max(4**2, 0.44 * weights)
        excess = max(new / (limit * old), 1) if old else 1
        total = beta * total + (limit * before if excess > 1 else newest)
        used = excess * total / weights
        if new > 1000**2 * old > 0:
            used = before * newest.max() / before.max()
        floored = used + relative_eps**2 * _mean(used, copies)
        floored = np.maximum(floored, n**2 / (1 if restarts else weights))
        yield wide(grad) / np.maximum(np.sqrt(floored), _TINY)


def running_gram(
    grads: Iterable[Matrix],
    decay: float = 0.8,
    damping: float = 0.1,
    every: int = 8,
    max_gain: float = np.inf,
    copies: Copies = None,
) -> Iterator[Matrix]:
    r = p = np.zeros(())
    for t, x in enumerate(map(wide, grads), 1):
        if not (x.any() or p.any()):  # There is nothing to whiten yet.
            yield x
            continue
        if t <= every or t % every == 0 or not p.any():
            newest = _gram(x, copies)
            r = decay * r + (1 - decay) * newest / newest.trace() if x.any() else r
            values, vectors = np.linalg.eigh(r)
            shift = max(damping, 1e-5 * len(r))
            gains = (values / values.mean() + shift) ** -0.5
            gains *= min(np.average(gains**2, weights=values) ** -0.5, max_gain * shift**0.5)
            p = (vectors * gains) @ vectors.T
        yield x @ p


def limited(
    inputs: Iterable[Matrix], radius: float, carry: bool = True, beta: float = 0
) -> Iterator[Matrix]:
    owed = np.zeros(())
    for x in inputs:
        owed = carry * owed + wide(x)
        step = cut((1 - beta) * owed, radius)
        owed = cut(owed - step, max(32, beta / (1 - beta)) * radius)
        yield step


def centred_for(
    grad: Matrix, x: Matrix, center: bool | None = None, copies: Copies = None
) -> Matrix:
    """By default, `x` is centred if no row of `grad` is zero, and all of them add up to zero."""
    if center is None:
        sums_to_zero = np.linalg.norm(wide(grad).sum(axis=0)) < 1e-3 * np.linalg.norm(wide(grad))
        center = bool(sums_to_zero and lengths(grad).all())
    return centre(x, copies) if center else x


def whitened(
    grads: Sequence[Matrix], relative_eps: float = 0, copies: Copies = None
) -> Iterator[Matrix]:
    """The stages of `paced` before its clip."""
    divided = row_rms(grads, relative_eps=relative_eps, fisher=True, copies=copies)
    return running_gram((0.87 * x for x in divided), damping=0.2, max_gain=3.5, copies=copies)


def paced(
    grads: Sequence[Matrix],
    rate: float,
    clip: float = 1,
    relative_eps: float = 0,
    center: bool | None = None,
    carry: bool = True,
    beta: float = 0.4,
) -> list[Matrix]:
    pairs = zip(
        grads, limited(whitened(grads, relative_eps), clip, carry, beta * carry), strict=True
    )
    return [-rate * np.sqrt(x.shape[1]) * centred_for(grad, x, center) for grad, x in pairs]


def momenta(
    grads: Sequence[Matrix], beta: float, copies: Copies = None
) -> Iterator[tuple[Matrix, Matrix]]:
    """The momentum after each gradient, and what that gradient added to it."""
    momentum = 0 * wide(grads[0])
    for t, grad in enumerate(grads, 1):
        added = (1 - beta) * wide(grad)
        new, held = (np.sqrt(_mean(lengths(x) ** 2, copies)) for x in (added, momentum))
        limit = np.clip(1 / max(beta**60, _TINY), 4, 32)
        if 0 < limit * held < new:
            added = cut(added * 4 * held / new, 4 * np.maximum(lengths(momentum), held))
        first_was_a_spike = 0 < (4 if t == 2 else limit / (1 - beta)) * new < held
        momentum = added + (0 if first_was_a_spike else beta * momentum)
        yield momentum, added


def rownorm(
    grads: Sequence[Matrix],
    rate: float,
    beta: float = 0.95,
    center: bool | None = None,
    copies: Copies = None,
) -> Iterator[Matrix]:
    for t, (momentum, _) in enumerate(momenta(grads, beta, copies), 1):
        rows = unit(momentum / (1 - beta**t), eps=1e-8)
        yield -rate * centred_for(grads[t - 1], rows, center, copies)


def sinkhorn(
    grads: Sequence[Matrix],
    rate: float,
    beta: float = 0.95,
    update_rms: float = 0.18,
    threshold: float = 1e-3,
    copies: Copies = None,
) -> Iterator[Matrix]:
    """Algorithm 1 of arXiv 2609.19969, step by step, on our momentum."""
    for momentum, added in momenta(grads, beta, copies):
        x = beta * momentum + added
        x = unit(x * (lengths(x) > threshold * _mean(lengths(x), copies)))
        for _ in range(5):
            x = unit(x / np.maximum(np.sqrt(_mean(x**2, copies)), _TINY))
        yield -rate * update_rms * np.sqrt(x.shape[1]) * x
