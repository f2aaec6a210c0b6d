"""Real gradients, and plain float64 NumPy versions of what the library computes."""

import json
from pathlib import Path

import jax
import numpy as np
from scipy.spatial.distance import pdist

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


def row_rms(grads, beta=0.999, relative_eps=0):
    mean_square = 0
    for t, grad in enumerate(grads, 1):
        mean_square = beta * mean_square + (1 - beta) * lengths(grad) ** 2
        floored = mean_square + relative_eps**2 * mean_square.mean()
        yield wide(grad) / np.maximum(np.sqrt(floored / (1 - beta**t)), 1e-300)


def running_gram(grads, decay=0.8, damping=0.1, every=8):
    r = 0
    for t, x in enumerate(map(wide, grads), 1):
        if t <= every or t % every == 0:
            r = decay * r + (1 - decay) * x.T @ x / np.sum(x * x)
            values, vectors = np.linalg.eigh(r)
            gains = (values + damping * values.mean()) ** -0.5
            p = (vectors * gains) @ vectors.T * np.sqrt(values.sum() / np.sum(values * gains**2))
        yield x @ p


def limited(inputs, radius, carry=True, beta=0):
    def cut(x, length):
        return x * np.minimum(1, length / np.maximum(lengths(x), 1e-300))

    owed = 0
    for x in inputs:
        owed = carry * owed + wide(x)
        step = cut((1 - beta) * owed, radius)
        owed = cut(owed - step, max(32, beta / (1 - beta)) * radius)
        yield step


def paced(grads, rate, clip=1, relative_eps=0, **options):
    rows = limited(running_gram(row_rms(grads, relative_eps=relative_eps)), clip, **options)
    return [-rate * np.sqrt(x.shape[1]) * centre(x) for x in rows]


def sinkhorn(grads, rate, beta=0.95, update_rms=0.18, threshold=1e-3):
    """Algorithm 1 of arXiv 2609.19969, step by step."""
    momentum = 0
    for grad in map(wide, grads):
        momentum = beta * momentum + (1 - beta) * grad
        x = beta * momentum + (1 - beta) * grad
        x[lengths(x)[:, 0] <= threshold * lengths(x).mean()] = 0
        for k in range(1, 12):
            x = unit(x) if k % 2 else unit(x.T).T
        yield -rate * update_rms * np.sqrt(x.shape[1]) * x


def diameter(x):
    return pdist(wide(x)).max(initial=0)


def closest(x):
    return pdist(wide(x)).min(initial=np.inf)


def ratio(x):
    distances = pdist(wide(x))
    return distances.min() / distances.max()


def error(actual, expected):
    return np.linalg.norm(wide(actual) - wide(expected)) / np.linalg.norm(wide(expected))


def steps(tx, grads, params=None):
    """The updates for a sequence of gradients."""
    state, update, out = tx.init(grads[0]), jax.jit(tx.update), []
    for grad in grads:
        step, state = update(grad, state, params)
        out.append(jax.device_get(step))
    return out


def once(tx, grad):
    return steps(tx, [grad])[0]
