"""Real gradients, comparisons, and the float64 reference under the same short name."""

import json
import os
from pathlib import Path

import jax
import numpy as np
from scipy.spatial.distance import pdist
from scipy.special import softmax

from hilbert_head.check import reference
from hilbert_head.check.reference import *  # noqa: F403
from hilbert_head.check.reference import wide

DATA = Path(__file__).parent / "data"


def platform():
    """Whose program a test runs, unless it asks for another's."""
    return os.environ.get("TESTS_AS_ON") or jax.default_backend().replace("gpu", "cuda")


def limit(on_cpu, on_gpu=5e-3):
    """For the error of a result that a GPU takes from 16-bit products, whose roundoff is 5e-4."""
    return on_cpu if platform() == "cpu" else max(on_cpu, on_gpu)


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


def diameter(x):
    return reference.diameter(finite(x))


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
    found, released = finite(found), wide(released)
    sizes = np.linalg.norm(found), np.linalg.norm(released)
    assert 0.25 * sizes[1] <= sizes[0] <= 2 * sizes[1]
    assert np.vdot(found, released) >= 0.5 * sizes[0] * sizes[1]


def wide_weights(grad):
    """Float32 weights, against which the update for a 16-bit gradient is not rounded."""
    return jax.tree.map(lambda x: np.zeros(x.shape, np.float32), grad)


def steps(tx, grads, params=None):
    """The updates for a sequence of gradients."""
    if params is None and any(x.dtype.itemsize == 2 for x in jax.tree.leaves(grads[0])):
        params = wide_weights(grads[0])
    state, update, out = tx.init(grads[0]), jax.jit(tx.update), []
    for grad in grads:
        step, state = update(grad, state, params)
        out.append(jax.device_get(step))
    return out


def once(tx, grad):
    return steps(tx, [grad])[0]
