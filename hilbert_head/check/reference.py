"""What the library should compute, in plain float64 NumPy, with the tokens on the first axis.

It shares no code with the library, and takes another route wherever there is one. A float64 run of
a large head would take far longer than the device's, so such a head repeats a few thousand distinct
rows, and `copies` says how often each of them occurs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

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


def _floor(grad: Matrix, n: Matrix, copies: Copies) -> Callable[[Matrix], Matrix]:
    """From a gradient with these norms, the function that gives any norms' floored squares.

    Each is a blend of the squared norm and the norm times that of one occurrence.
    """
    n = n / n.max()
    tokens = len(n) if copies is None else copies.sum()

    def total(x: Matrix) -> Matrix:
        return tokens * _mean(x, copies)

    cap = total(n) / 16
    for _ in range(2):
        cap = total(n * (n <= cap)) / np.maximum(16 - total(n > cap), 1)
    cap = np.maximum(cap, 1e-15)
    capped = np.minimum(n, cap)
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
    return lambda n: n**2 + share * n * (occurrence * np.maximum(n / cap, n.max()) - n)


class _History(NamedTuple):
    """This keeps the sum of the weights, where the library keeps a bias-corrected root."""

    total: Matrix
    weights: float = 0
    trusted: bool = False  # Whether a second gradient has been compared with the first.

    def after(
        self, n: Matrix, newest: Matrix, beta: float, relative_eps: float, copies: Copies
    ) -> tuple[Matrix, "_History"]:
        """The divisors of rows with the norms `n`, which add `newest` to their mean squares."""
        before = self.total / (self.weights or 1)
        new, old = _mean(newest, copies).item(), _mean(before, copies).item()
        restarts = old == 0 or (not self.trusted and 0 < 4**2 * new < old)
        total = self.weights * newest if restarts else self.total
        weights = beta * self.weights + 1
        limit = max(4**2, 0.44 * weights)
        excess = max(new / (limit * old), 1) if old else 1
        total = beta * total + (limit * before if excess > 1 else newest)
        used = excess * total / weights
        if new > 1000**2 * old > 0:
            used = before * newest.max() / before.max()
        floored = used + relative_eps**2 * _mean(used, copies)
        floored = np.maximum(floored, n**2 / (1 if restarts else weights))
        history = _History(total, weights, self.trusted or (new > 0 and old > 0))
        return np.maximum(np.sqrt(floored), _TINY), history


def row_rms(
    grads: Sequence[Matrix],
    beta: float = 0.999,
    relative_eps: float = 0,
    fisher: bool = False,
    mean_square: Matrix | float = 0,
    steps: int = 0,
    copies: Copies = None,
) -> Iterator[Matrix]:
    """It starts as if `steps` earlier gradients had left this `mean_square`."""
    weights = np.sum(beta ** np.arange(steps))
    history = _History(np.full((len(grads[0]), 1), weights * mean_square), weights, steps > 1)
    for grad in grads:
        n = lengths(grad)
        newest = _floor(grad, n, copies)(n) if fisher and n.any() else n**2
        divisors, history = history.after(n, newest, beta, relative_eps, copies)
        yield wide(grad) / divisors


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


def _qr(x: Matrix) -> Matrix:
    q, r = np.linalg.qr(x)
    return q * np.sign(np.diagonal(r))


def lean(grads: Sequence[Matrix], rate: float, copies: Copies = None) -> Iterator[Matrix]:
    """With the d × d matrices that the library never forms. No gradient may be all zero."""
    height, d = grads[0].shape
    q = _qr(np.random.RandomState(0).standard_normal((min(4, d), d)).T)
    history, scales, refreshes = _History(np.zeros((height, 1))), np.ones(d), 0
    columns = earlier = skew = slow = drift = travel = variance = np.zeros(())
    for t, grad in enumerate(map(wide, grads), 1):
        if t <= 8 or t % 32 == 31:
            refreshes, n = refreshes + 1, lengths(grad * scales)
            floor, share = _floor(grad, n, copies), 1 / min(refreshes, 5)
            x = grad / history.after(n, floor(n), 0.999, 0, copies)[0]
            columns = (1 - share) * columns + share * _mean(x**2, copies) / _mean(
                x**2, copies
            ).sum()
            scales = (columns + 0.2 / d) ** -0.5
            scales /= np.sqrt(np.sum(columns * scales**2))
            gram = _gram(x * scales, copies)
            r = (1 - share) * earlier + share * gram / gram.trace()
            skew = (1 - share) * skew + share * _mean((x * scales @ q[:, 0]) ** 3, copies)
            old, q = q, _qr((r + 0.2 / d * np.eye(d)) @ q)
            energy = np.maximum(np.diagonal(q.T @ r @ old), 0)
            energy[0] /= q[:, 0] @ old[:, 0]
            earlier, others = (q * energy) @ q.T, d - len(energy)
            spectrum = np.append(energy, [max(1 - energy.sum(), 0) / max(others, 1)] * others)
            gains = (spectrum + 0.2 / d) ** -0.5
            gains *= min(np.sum(spectrum * gains**2) ** -0.5, 3.5 * (0.2 / d) ** 0.5)

        n = lengths(grad * scales)
        divisors, history = history.after(n, floor(n), 0.999, 0, copies)
        y = grad * scales / divisors
        slow, first = 0.8 * slow + 0.2 * y @ q, y @ q[:, :1]
        drift, travel = 0.95 * drift + first, 0.95 * travel + np.abs(first)
        variance = 0.95**2 * variance + first**2 * floor(n) / (n**2 + _TINY)
        boost = 3 * drift**4 / (drift**4 + 4 * variance**2 + _TINY) * (drift * skew > 0)
        boost *= np.interp(np.abs(drift) / (travel + _TINY), [0.9, 1], [0, 1])
        boost *= np.sqrt(np.clip((1 - energy[0]) / energy[0], 0, 1))
        u = gains[-1] * y @ (np.eye(d) - q @ q.T) + (gains[: len(energy)] * slow) @ q.T
        yield -rate * np.sqrt(d) * cut(u + boost * first * q[:, 0], 8)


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
