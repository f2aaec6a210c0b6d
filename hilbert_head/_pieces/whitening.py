"""Whitening the hidden axis by the damped inverse square root of a running Gram matrix."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from hilbert_head._core import options, precision
from hilbert_head._core.leaves import Head, Layout
from hilbert_head._core.numerics import reciprocal, safe_sqrt, saturated, unit_scale, when
from hilbert_head._core.rows import Devices, Rows, ScaledRows
from hilbert_head._core.sharding import Split, by_token
from hilbert_head._core.transform import Number, Rule, Transformation, as_transformation, zero_count
from hilbert_head._state import RunningGramState

# As a share of the trace. The preconditioner's error is about float32's rounding divided by this.
_LEAST_DAMPING = 1e-5


def scale_by_running_gram(
    decay: ArrayLike = 0.8,
    damping: ArrayLike = 0.1,
    every: int = 8,
    *,
    max_gain: ArrayLike | None = None,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Whitens the hidden axis: X becomes X P, at the cost of one V × d matmul a step.

    The preconditioner P is refreshed every few steps, as in one-sided Shampoo:

        R = decay R + (1 - decay) XᵀX / tr(XᵀX)
        P = (R + damping · tr(R) / d · I)^(-1/2), scaled so that tr(P R P) = tr(R)

    That scaling lets X keep about its size.

    Args:
        decay: The share of R that a refresh keeps.
        damping: Added to the eigenvalues of R, in units of their mean. At least 1e-5 d is added.
        every: Each of the first `every` steps refreshes, and then each multiple of it.
        max_gain: P is scaled down where it could lengthen some direction more than this many
            times, which happens if one direction holds nearly all of X. By default it never is.
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax transformation that keeps the gradient's sign and takes every leaf for a head. Its
        state is a `RunningGramState`.

    References:
        - Shampoo: Gupta, Koren and Singer, arXiv 1802.09568.

    Examples:
        >>> tx = hh.scale_by_running_gram(damping=1e-3, vocab_axis=0)
        >>> x = jnp.diag(jnp.array([7.0, 1.0]))
        >>> tx.update(x, tx.init(x))[0].diagonal().round().tolist()
        [5.0, 5.0]
    """
    options.number("decay", decay, below=1)
    options.positive("damping", damping)
    options.number("every", every, low=1, below=2**31, integer=True)

    if max_gain is not None:
        options.positive("max_gain", max_gain)

    rule = RunningGram(decay, damping, every, max_gain)
    return as_transformation(rule, Layout(vocab_axis, vocab_size, replicated))


class RunningGram(Rule[RunningGramState]):
    decay: Number
    damping: Number
    every: Number
    max_gain: Number | None

    holds = ("gram", "preconditioner")

    def init(self, head: Head) -> RunningGramState:
        return RunningGramState(zero_count(), head.zeros_square(), head.zeros_square())

    def update(
        self, grad: Array, state: RunningGramState, rows: Rows, _: Array
    ) -> tuple[Array, RunningGramState, Array]:
        scale, norms = rows.scaled_norms(grad.astype(rows.dtype))
        x = ScaledRows(grad, scale, norms, gain=reciprocal(scale))
        update, *squares = self.whiten(x, state.gram, state.preconditioner, state.count, rows)
        return update, RunningGramState(state.count, *squares), rows.all_finite(norms)

    def whiten(
        self, x: ScaledRows, gram: Array, preconditioner: Array, count: Array, rows: Rows
    ) -> tuple[Array, Array, Array]:
        """X P, R and P. Those two stay as they are if X is not finite.

        Both matmuls take their operands in 16 bits on an accelerator, where float16 has little
        range. So X P is taken of rows of moderate size, which get their gains afterwards, and XᵀX
        of rows whose largest norm is near 1. Only bfloat16 rows go into X P as they are.
        """
        # The count stops at the largest int32, which is no multiple of `every`. There is no P yet
        # if the count was set by hand.
        due = (
            (count <= self.every)
            | (count % self.every == 0)
            | (count == jnp.iinfo(count.dtype).max)
            | (preconditioner[0, 0] == 0)
        )
        gain = jnp.where(x.norms == 0, 0, x.gain)
        peak = rows.peak(gain * x.norms)
        weights, due = gain * unit_scale(peak), due & jnp.isfinite(peak)

        # A bfloat16 gradient goes in as it came, so that no float32 copy is stored or resharded.
        arrays = x.unscaled.astype(rows.dtype), x.scale, weights, gram, preconditioner
        takes = Split.HEAD, Split.PER_ROW, Split.PER_ROW, Split.SQUARE, Split.SQUARE
        returns = Split.HEAD, Split.NONE, Split.SQUARE, Split.SQUARE
        sharded = by_token(_precondition, rows, takes, returns)
        product, diagonal, gram, preconditioner = sharded(*arrays, due=due, rule=self)
        factor = x.gain
        if rows.dtype == jnp.bfloat16:
            # A row near the largest float may have overflowed, and padding can hold anything. With
            # two factors for each row and not one, XLA would store the result in float32.
            product = jnp.where(jnp.isfinite(product), product, 0)
            factor = saturated(gain * x.scale)
        return factor * product * rows.per_column(diagonal), gram, preconditioner


def _precondition(
    grad: Array,
    scale: Array,
    weights: Array,
    gram: Array,
    preconditioner: Array,
    rows: Rows,
    *,
    due: Array,
    rule: RunningGram,
) -> tuple[Array, Array, Array, Array]:
    """The part of `whiten` that needs whole rows on each device.

    The product lacks P's diagonal, by which the caller multiplies its columns. P's largest entries
    are there, and their rounding to 16 bits would err in the same way for every row.
    """

    def refresh() -> tuple[Array, Array]:
        newest = rows.devices.sum(rows.gram(grad, scale, weights, matmul=precision.one_pass))
        new = _average(gram, newest, rule.decay, rows.square_devices)
        return new, _inverse_root(
            new, preconditioner, rule.damping, rule.max_gain, rows.square_devices
        )

    r, p = when(due, refresh, (gram, preconditioner))
    as_stored = grad.dtype == jnp.bfloat16
    matmul = functools.partial(precision.one_pass, round_result=True, bfloat16=as_stored)
    whole = rows.square_devices.gather(p)
    # Without the barrier, XLA would look the diagonal up in the loops over the head, slowing a CPU.
    diagonal = lax.optimization_barrier(jnp.diagonal(whole))
    x = grad.astype(p.dtype) if as_stored else rows.mask(grad) * scale
    return rows.matmul(x, whole * reciprocal(diagonal), matmul), diagonal, r, p


def _average(old: Array, newest: Array, decay: Array | float, devices: Devices) -> Array:
    """This device's rows of the new R, from its rows of the old one and the whole of XᵀX."""
    trace = jnp.trace(newest)
    newest = lax.dynamic_slice_in_dim(newest, devices.rank() * len(old), len(old))
    # A zero gradient says nothing about the hidden axis, and must not decay what is known.
    return jnp.where(trace == 0, old, decay * old + (1 - decay) * newest * reciprocal(trace))


def _inverse_root(
    r: Array,
    previous: Array,
    damping: Array | float,
    max_gain: Array | float | None,
    devices: Devices,
) -> Array:
    """P = (R + damping · tr(R) / d · I)^(-1/2), scaled so that tr(P R P) = tr(R) if it may be.

    Each device holds a slice of the rows of `r`, of the `previous` P and of the result.

    This is the coupled cubic Newton–Schulz iteration, which drives M = P (R + shift) P to the
    identity. The damping puts a known floor under the square roots of M's eigenvalues, so each
    step can be stretched to raise that floor 2.6 times, where the textbook's step gives 1.5.
    """
    width, matmul = r.shape[1], precision.three_pass
    eye = devices.identity(width, r.dtype)
    trace = devices.sum(jnp.sum(r * eye))
    shift = jnp.maximum(jnp.asarray(damping / width, r.dtype), _LEAST_DAMPING)

    def next_factor(m: Array, floor: Array) -> tuple[Array, Array]:
        gain, stretch, floor = _stretched(floor)
        return gain * (3 * eye - stretch * m), floor

    def step(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        p, m, factor, floor = carry
        m = matmul(matmul(m, factor), factor)
        factor, floor = next_factor(m, floor)
        factor = devices.gather(factor)
        return matmul(p, factor), m, factor, floor

    m = (r * reciprocal(trace) + shift * eye) / (1 + shift)
    least_root = jnp.sqrt(shift / (1 + shift))  # So no eigenvalue of P is above its reciprocal.
    p, floor = next_factor(m, least_root)
    # The loop is unrolled, as `when` asks. A traced damping gets the steps that the least needs.
    least = max(damping / width if isinstance(damping, int | float) else 0, _LEAST_DAMPING)
    steps = _steps_to_converge(math.sqrt(least / (1 + least)), float(jnp.finfo(r.dtype).eps))
    p, m, *_ = lax.fori_loop(1, steps, step, (p, m, devices.gather(p), floor), unroll=True)
    whitened_trace = devices.sum(jnp.sum(matmul(r, devices.gather(p)) * p))
    keeps_size = safe_sqrt(trace * reciprocal(whitened_trace))
    p *= keeps_size if max_gain is None else jnp.minimum(keeps_size, max_gain * least_root)

    # If rounding has given R an eigenvalue below -shift, M diverges and P is useless. Keep the
    # previous P then, or the identity if there is none, so that the head goes on training.
    converged = (whitened_trace > 0) & (devices.sum(jnp.sum(m * m)) < 1.01 * width + 1)
    previous = jnp.where(devices.sum(jnp.sum(previous * eye)) > 0, previous, eye)
    return jnp.where(converged, p, previous)


def _stretched(floor: Number) -> tuple[Number, Number, Number]:
    """The coefficients of the step that raises this floor most, and the floor that it leaves."""
    stretch = 3 / (1 + floor + floor * floor)
    gain = stretch**0.5 / 2
    return gain, stretch, gain * (3 - stretch * floor * floor) * floor


def _steps_to_converge(floor: float, eps: float) -> int:
    """Until the floor is 1 but for rounding. In float32 that is to the 16 bits of `three_pass`."""
    return 0 if floor > 1 - 128 * eps else 1 + _steps_to_converge(_stretched(floor)[2], eps)
