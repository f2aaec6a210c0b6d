"""Real gradients, and plain float64 NumPy versions of what the library computes."""

import json
from pathlib import Path

import jax
import numpy as np
from scipy.spatial.distance import pdist
from scipy.special import softmax
from scipy.stats import entropy, gmean

DATA = Path(__file__).parent / "data"


def momentum():
    return np.load(DATA / "head_momentum_4096x64.npy")


def gpt2():
    return np.load(DATA / "gpt2_gradient_1024x128.npy")


def trees():
    return json.loads((DATA / "param_trees.json").read_text())


def small(rows=300, columns=16):
    """The heaviest rows of a real gradient, and as many light ones."""
    x = momentum()
    order = np.argsort(-np.linalg.norm(x, axis=1))
    return x[np.r_[order[: rows - rows // 2], order[len(x) - rows // 2 :]], :columns]


def widened(width, rows=1024):
    """Rows of GPT-2's gradient at any width: shuffled copies of its columns, side by side."""
    x, rng = gpt2()[:: 1024 // rows][:rows], np.random.default_rng(0)
    order = np.argsort(-np.linalg.norm(x, axis=1))
    # Swapping rows of like weight keeps the heavy tail, and makes each copy add to the rank.
    swaps = (np.argsort(np.arange(rows) + rng.uniform(0, 16, rows)) for _ in range(0, width, 128))
    return np.concatenate([x[order[swap]] for swap in swaps], axis=1)[:, :width]


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def wide(x):
    return np.asarray(x).astype(np.float64)


def lengths(x):
    return np.linalg.norm(wide(x), axis=1, keepdims=True)


def centre(x):
    return wide(x) - wide(x).mean(axis=0)


def unit(x, eps=0.0):
    return wide(x) / np.maximum(lengths(x) + eps, 1e-300)


def newton_schulz(x, steps=5):
    u, s, vt = np.linalg.svd(wide(x), full_matrices=False)
    s = s / np.linalg.norm(s)
    for _ in range(steps):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s) @ vt


def bursts(x, steps):
    """Gradients made of `x`, in which each step has other rows and columns that are large."""
    rng = np.random.default_rng(0)
    gains = (rng.lognormal(0, 1.5, (len(x), 1)) for _ in range(steps))
    return [(np.roll(x, t // 3, axis=1) * gain).astype(np.float32) for t, gain in enumerate(gains)]


def softmax_gradients(steps, tokens=512, width=32, batch=128):
    """Those of a whole head on Zipf-distributed text, in which half of the tokens never occur."""
    rng = np.random.default_rng(0)
    prior = np.log(1 / np.arange(1, tokens + 1) ** 1.3) - 4 * (np.arange(tokens) >= tokens // 2)
    head, mean = 0.1 * rng.normal(size=(tokens, width)), rng.normal(size=width)
    found = []
    for _ in range(steps):
        hidden = mean + rng.normal(size=(batch, width))
        error = softmax(prior + (hidden - mean) @ head.T, axis=1)
        error[
            np.arange(batch), rng.choice(tokens // 2, batch, p=softmax(prior[: tokens // 2]))
        ] -= 1
        found.append(error.T @ hidden / batch)
    return np.float32(found)


def finite(x):
    """Every comparison goes through this, since Python's `max` and a negated test let NaN pass."""
    assert np.isfinite(wide(x)).all(), "It is not finite."
    return wide(x)


def rms(x):
    return np.sqrt(np.mean(x**2))


def row_rms(grads, beta=0.999, relative_eps=0, fisher=False, mean_square=0, steps=0):
    """This keeps the sum of the weights, where the library keeps a bias-corrected root.

    It starts as if `steps` earlier gradients had left this `mean_square`.
    """
    weights = np.sum(beta ** np.arange(steps))
    total = np.full((len(grads[0]), 1), weights * mean_square)
    for t, grad in enumerate(grads, steps + 1):
        n, before = lengths(grad), total / (weights or 1)
        occurrence = gmean(n[n > 0], weights=n[n > 0]) if n.any() else 0
        covered = np.exp(entropy(n[:, 0])) / len(n) if n.any() else 1
        newest = n**2 + fisher * (1 - covered) ** 2 * n * (occurrence - n)
        is_spike = 0 < 4**2 * before.sum() < newest.sum()
        restarts = t == 2 and 0 < 4**2 * newest.sum() < before.sum()
        total = weights * newest if restarts else total
        total, weights = beta * total + (4**2 * before if is_spike else newest), beta * weights + 1
        used = newest if is_spike else total / weights
        floored = np.maximum(
            used + relative_eps**2 * used.mean(), n**2 / (1 if restarts else weights)
        )
        yield wide(grad) / np.maximum(np.sqrt(floored), 1e-300)


def running_gram(grads, decay=0.8, damping=0.1, every=8, max_gain=np.inf):
    r = 0
    for t, x in enumerate(map(wide, grads), 1):
        if t <= every or t % every == 0:
            r = decay * r + (1 - decay) * x.T @ x / np.sum(x * x)
            values, vectors = np.linalg.eigh(r)
            gains = (values / values.mean() + damping) ** -0.5
            gains *= min(np.average(gains**2, weights=values) ** -0.5, max_gain * damping**0.5)
            p = (vectors * gains) @ vectors.T
        yield x @ p


def cut(x, length):
    return x * np.minimum(1, length / np.maximum(lengths(x), 1e-300))


def limited(inputs, radius, carry=True, beta=0):
    owed = 0
    for x in inputs:
        owed = carry * owed + wide(x)
        step = cut((1 - beta) * owed, radius)
        owed = cut(owed - step, max(32, beta / (1 - beta)) * radius)
        yield step


def centred_for(grad, x, center=None):
    """By default, `x` is centred if no row of `grad` is zero, and all of them add up to zero."""
    if center is None:
        sums_to_zero = np.linalg.norm(wide(grad).sum(axis=0)) < 1e-3 * np.linalg.norm(wide(grad))
        center = sums_to_zero and lengths(grad).all()
    return centre(x) if center else x


def paced(grads, rate, clip=1, relative_eps=0, center=None, carry=True, beta=0.4):
    divided = (0.87 * x for x in row_rms(grads, relative_eps=relative_eps, fisher=True))
    rows = limited(running_gram(divided, damping=0.2, max_gain=3.5), clip, carry, beta * carry)
    pairs = zip(grads, rows, strict=True)
    return [-rate * np.sqrt(x.shape[1]) * centred_for(grad, x, center) for grad, x in pairs]


def momenta(grads, beta):
    """The momentum after each gradient, and what that gradient added to it."""
    momentum = 0 * wide(grads[0])
    for t, grad in enumerate(grads, 1):
        added, held = (1 - beta) * wide(grad), rms(lengths(momentum))
        if 0 < 4 * held < rms(lengths(added)):
            added *= 4 * held / rms(lengths(added))
            added = cut(added, 4 * np.maximum(lengths(momentum), held))
        first_was_a_spike = t == 2 and 0 < 4 * rms(lengths(added)) < held
        momentum = added + (0 if first_was_a_spike else beta * momentum)
        yield momentum, added


def rownorm(grads, rate, beta=0.95, center=None):
    for t, (grad, (momentum, _)) in enumerate(zip(grads, momenta(grads, beta), strict=True), 1):
        yield -rate * centred_for(grad, unit(momentum / (1 - beta**t), eps=1e-8), center)


def sinkhorn(grads, rate, beta=0.95, update_rms=0.18, threshold=1e-3):
    """Algorithm 1 of arXiv 2609.19969, step by step, on our momentum."""
    for momentum, added in momenta(grads, beta):
        x = beta * momentum + added
        x[lengths(x)[:, 0] <= threshold * lengths(x).mean()] = 0
        for k in range(1, 12):
            x = unit(x) if k % 2 else unit(x.T).T
        yield -rate * update_rms * np.sqrt(x.shape[1]) * x


def diameter(x):
    return pdist(finite(x)).max(initial=0)


def closest(x):
    return pdist(finite(x)).min(initial=np.inf)


def ratio(x):
    distances = pdist(finite(x))
    return finite(distances.min() / distances.max()).item()


def error(actual, expected):
    difference = np.linalg.norm(finite(actual) - finite(expected))
    return finite(difference / np.linalg.norm(wide(expected))).item()


def assert_goes_on(found, released):
    """The update is of the size that an earlier release's was, and points much the same way."""
    found, released = centre(finite(found)), centre(released)
    sizes = np.linalg.norm(found), np.linalg.norm(released)
    assert 0.25 * sizes[1] <= sizes[0] <= 2 * sizes[1]
    assert np.vdot(found, released) >= 0.5 * sizes[0] * sizes[1]


def steps(tx, grads, params=None):
    """The updates for a sequence of gradients."""
    state, update, out = tx.init(grads[0]), jax.jit(tx.update), []
    for grad in grads:
        step, state = update(grad, state, params)
        out.append(jax.device_get(step))
    return out


def once(tx, grad):
    return steps(tx, [grad])[0]
