"""What the guard against spikes, the floor and the rounding do to toy heads, beside Adam."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hilbert_head as hh
from benchmarks.harness import table
from tests import toys

_HEADS = {
    "Adam": optax.adam(3e-3),
    "`lean`": hh.lean(3e-3),
    "`paced`": hh.paced(3e-3),
    "`carry=False`": hh.paced(3e-3, carry=False),
    "`rownorm`": hh.rownorm(3e-3),
    "`sinkhorn`": hh.sinkhorn(3e-3),
    "`hilbert`": hh.hilbert(0.012, max_shift=0),
}
_ADAPTIVE = {"Adam": optax.adam, "`lean`": hh.lean, "`paced`": hh.paced}
# The period, the usual batch's tokens, the other batch's, whether the loss is a mean, and steps.
_BATCHES = [
    (20, 32, 2048, False, 3000),
    (100, 32, 2048, False, 3000),
    (200, 32, 2048, False, 3000),
    (200, 32, 2048, False, 12000),
    (20, 2048, 8, True, 3000),
    (20, 2048, 1, True, 3000),
]
_STUDENTS = {
    "The teacher plus noise, 300 steps": (1e-3, {}),
    "1,000 steps": (1e-3, {"steps": 1000}),
    "At a temperature of 2": (1e-3, {"temperature": 2}),
    "8,192 tokens": (1e-3, {"tokens": 8192}),
    "Its tail is too likely": (1e-3, {"slope": 0.9}),
    "Its tail is too unlikely": (1e-3, {"slope": 1.1}),
    "Zero, 300 steps at ten times the rate": (1e-2, {"scale": 0}),
    "Zero, 1,500 steps": (1e-2, {"scale": 0, "steps": 1500}),
}


def recurring_batches() -> None:
    def row(every: int, usual: int, other: int, mean: bool, steps: int) -> list[object]:
        title = f"{other:,} among {usual:,}, every {every}, {'mean' if mean else 'summed'}"
        shares = (toys.learned_share(x, every, usual, other, mean, steps) for x in _HEADS.values())
        return [title, f"{steps:,}", *(f"{x:.2f}" for x in shares)]

    table(["Tokens in the odd batch", "Steps", *_HEADS], (row(*x) for x in _BATCHES))


def distillation() -> None:
    def row(title: str, rate: float, case: dict[str, float]) -> list[object]:
        return [title, *(f"{toys.tail_error(x(rate), **case):.2f}" for x in _ADAPTIVE.values())]

    table(["The student", *_ADAPTIVE], (row(x, *y) for x, y in _STUDENTS.items()))


def other_losses() -> None:
    losses = {
        "Label smoothing: KL from the truth": toys.with_label_smoothing,
        "A sampled softmax: the same": toys.with_a_sampled_softmax,
        "Policy gradient: reward, entropy": toys.by_policy_gradient,
    }

    def row(title: str, rate: float) -> list[object]:
        found = (np.atleast_1d(losses[title](x(rate))) for x in _ADAPTIVE.values())
        return [title, f"{rate:g}", *(", ".join(f"{y:.2f}" for y in x) for x in found)]

    rows = (row(title, rate) for title in losses for rate in (1e-3, 1e-2, 1e-1))
    table(["Loss", "Learning rate", *_ADAPTIVE], rows)


def later_factor() -> None:
    """The share of the intended change that a bfloat16 head gets, if a factor follows `paced`."""
    weights, grad = jax.random.normal(jax.random.key(0), (2, 4096, 256))
    weights, tx = (0.1 * weights).astype(jnp.bfloat16), hh.paced(2e-5, vocab_axis=0)
    wide = weights.astype(jnp.float32)
    plain, dithered = (tx.update(grad, tx.init(x), x)[0] for x in (wide, weights))
    exact = optax.apply_updates(weights, dithered) - wide

    def share(update: jax.Array, factor: float) -> str:
        change = optax.apply_updates(weights, factor * update) - wide
        return f"{np.vdot(change, plain) / (factor * np.vdot(plain, plain)):.0%}"

    factors = 0.1, 0.3, 0.4, 0.5, 0.6, 0.8, 1, 1.4, 2
    forms = {"Not rounded": plain, "The exact difference": exact, "Dithered, as ours is": dithered}
    rows = ([title, *(share(x, factor) for factor in factors)] for title, x in forms.items())
    table(["The update, times", *map(str, factors)], rows)


if __name__ == "__main__":
    recurring_batches()
    distillation()
    other_losses()
    later_factor()
