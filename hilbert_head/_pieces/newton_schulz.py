"""Muon's Newton–Schulz iteration, run on the d × d Gram matrix.

Each step multiplies X by a polynomial of R = XᵀX. The polynomials can be accumulated from R alone,
so five steps cost two V × d matmuls instead of ten (after Dao-AILab/gram-newton-schulz).
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from hilbert_head._core import options, precision
from hilbert_head._core.leaves import Layout
from hilbert_head._core.numerics import reciprocal, safe_sqrt, unit_scale
from hilbert_head._core.rows import Devices, Rows
from hilbert_head._core.sharding import map_by_token
from hilbert_head._core.transform import Number, StatelessRule, Transformation, as_transformation

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Keller Jordan's, as in Optax.

# Rounding leaves R with eigenvalues slightly below zero, and each step multiplies them by 12.
# Forming R afresh this often keeps them harmless for any number of steps.
_STEPS_PER_GRAM = 5


def scale_by_newton_schulz(
    ns_steps: int = 5,
    *,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Muon's Newton–Schulz iteration, without its momentum, in two V × d matmuls.

    After division by the Frobenius norm, each step maps every singular value s to
    3.4445 s - 4.775 s³ + 2.0315 s⁵. That lifts s to between 0.68 and 1.21, but by at most 3.4445
    times a step, so five steps leave a real head gradient far from orthogonal.

    Args:
        ns_steps: The number of steps. Any number is stable.
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax transformation that keeps the gradient's sign and takes every leaf for a head. It
        has no state.

    References:
        - Jordan et al., *Muon: An optimizer for hidden layers in neural networks*, 2024.
        - The iteration on the Gram matrix: Dao-AILab/gram-newton-schulz.

    Examples:
        >>> tx = hh.scale_by_newton_schulz(vocab_axis=0)
        >>> x = jnp.diag(jnp.array([100.0, 1.0]))
        >>> [round(s, 1) for s in tx.update(x, tx.init(x))[0].diagonal().tolist()]
        [0.7, 0.7]
    """
    options.number("ns_steps", ns_steps, low=1, integer=True)
    return as_transformation(_NewtonSchulz(ns_steps), Layout(vocab_axis, vocab_size, replicated))


class _NewtonSchulz(StatelessRule):
    steps: Number

    def update(self, grad: Array, state: Any, rows: Rows, _: Array) -> tuple[Array, Any]:
        peak = rows.peak(grad)
        return map_by_token(newton_schulz, grad, rows, steps=self.steps, peak=peak), state


def newton_schulz(x: Array, rows: Rows, *, steps: Array | int, peak: Array) -> Array:
    """Divides by the Frobenius norm and iterates `steps` times. Call it inside `by_token`.

    `peak` is at least the largest entry of `x`, and not many orders of magnitude more.
    """
    # A momentum that has decayed to the edge of underflow holds only rounding, and counts as zero.
    scale = unit_scale(peak) * (peak > 16 * jnp.finfo(x.dtype).tiny)
    rounds, first = divmod(steps - 1, _STEPS_PER_GRAM)
    x = _iterate(x, first + 1, rows, scale)
    if isinstance(rounds, int) and rounds == 0:
        return x
    return lax.fori_loop(0, rounds, lambda _, x: _iterate(x, _STEPS_PER_GRAM, rows), x)


def _iterate(x: Array, steps: Array | int, rows: Rows, scale: Array | None = None) -> Array:
    """Up to five steps. The first round gets a `scale` for `x`, and also normalises it."""
    first, scale = scale is not None, jnp.ones((), x.dtype) if scale is None else scale
    # The Gram matrix squares the condition number, so one pass of 16 bits is not enough here.
    r, width = rows.gram(x, scale, matmul=precision.three_pass_symmetric), rows.width
    gain = reciprocal(safe_sqrt(rows.devices.sum(jnp.trace(r)))) if first else 1
    r = rows.devices.sum_scatter(jnp.pad(r * gain * gain, (0, -width % rows.devices.size)))
    factor = gain * _polynomial(r, steps, rows.devices)[:width, :width]
    return rows.matmul(rows.mask(x) * scale, factor, precision.three_pass)


def _polynomial(r: Array, steps: Array | int, devices: Devices) -> Array:
    """The matrix that `steps` iterations multiply X by. Each device computes a slice of it."""
    (a, b, c), matmul = _COEFFICIENTS, precision.full
    eye = devices.identity(r.shape[1], r.dtype)

    def factor(r: Array) -> Array:
        return a * eye + b * r + c * matmul(r, devices.gather(r))

    def step(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        product, z, r = carry
        r = matmul(matmul(r, z), z)
        z = devices.gather(factor(r))
        return matmul(product, z), z, r

    first = factor(r)
    return devices.gather(lax.fori_loop(0, steps - 1, step, (first, devices.gather(first), r))[0])
