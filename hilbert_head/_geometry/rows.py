"""Row-wise arithmetic that survives any finite scale and never hides a NaN."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from hilbert_head._geometry import folding
from hilbert_head._geometry.block import RowBlock
from hilbert_head._geometry.step import Fields, Needs, Result, step


def magnitude(x: Array) -> Array:
    """|x|, with infinity for NaN, which `max` may drop."""
    return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x))


def peak(x: Array, block: RowBlock) -> Array:
    """The largest magnitude in the head: infinite unless all of it is finite."""
    x = lax.stop_gradient(x)
    if folding.applies(x, 1):
        return block.all_max(folding.reduce(magnitude(x), 1, folding.MAX).max())
    return block.all_max(magnitude(block.largest(x) + jnp.sum(x - x)))


def inverse_scale(top: Array) -> Array:
    """A power of two that brings `top` near 1 without rounding; NaN for an infinite `top`."""
    info, top = jnp.finfo(top.dtype), lax.stop_gradient(top)
    exponent = jnp.clip(-jnp.frexp(top)[1], info.minexp, -info.minexp)
    bits = (exponent + 1 - info.minexp).astype(f"int{info.bits}") << info.nmant
    return jnp.where(jnp.isfinite(top), lax.bitcast_convert_type(bits, top.dtype), jnp.nan)


def reciprocal(x: Array) -> Array:
    """1 / x, but 0 at 0."""
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))


def root(x: Array) -> Array:
    """√x, but 0 at and below 0, where its derivative is 0 too."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def norms(x: Array) -> Array:
    """Lengths along the last axis of an array whose squares neither overflow nor underflow."""
    return root(folding.reduce(x * x, x.ndim - 1, folding.SUM, keepdims=False))


def lengths(x: Array, block: RowBlock) -> Array:
    """The same for the rows of a block."""
    return root(block.row_sum(x * x))


def scaled_lengths(x: Array, block: RowBlock) -> tuple[Array, Array]:
    """A `scale` and a `length` for each row of any size, whose true length is `length / scale`."""
    scale = folding.stored(inverse_scale(block.row_max(jnp.abs(lax.stop_gradient(x)))), x)
    # Doubled, so that the compiler does not store `x * scale` to share it with the caller.
    return scale, lengths(x * (2 * scale), block) / 2


def mean_row(x: Array, block: RowBlock) -> Array:
    return block.column_sum(x) / jnp.asarray(block.count, x.dtype)


def is_flat(x: Array, block: RowBlock, eps: ArrayLike) -> Array:
    """Whether all rows are equal but for rounding of relative size `eps`."""
    x = lax.stop_gradient(x)
    high, low = (
        block.column_max(block.mask(x, -jnp.inf)),
        -block.column_max(block.mask(-x, -jnp.inf)),
    )
    return (high / 4 - low / 4).max() <= eps * jnp.maximum(high, -low).max()


@step(Needs.REDUCTIONS)
def center(x: Array, state: Fields, block: RowBlock) -> Result:
    """Subtracts the mean row, and leaves no rounding residue for a later stage to enlarge.

    Rows that are equal but for rounding become exactly zero. A mean that is zero but for rounding,
    as a softmax gradient's is, stays in: subtracting it would swamp the rows of rare tokens.
    """
    scale = inverse_scale(peak(x, block))
    x = x * scale
    mean = mean_row(x, block)
    rest = mean_row(block.mask(x - mean), block)
    matters = jnp.abs(mean + rest).max() > block.eps * mean_row(jnp.abs(x), block).max() / 2
    centred = x - matters * mean - matters * rest
    return centred * jnp.where(is_flat(x, block, block.eps), 0 * scale, 1 / scale), {}


@step(Needs.REDUCTIONS)
def normalize(x: Array, state: Fields, block: RowBlock) -> Result:
    scale, length = scaled_lengths(x, block)
    return x * scale * reciprocal(length), {}


@step(Needs.REDUCTIONS)
def divide_by_rms(
    x: Array, state: Fields, block: RowBlock, *, beta: float, clip: float | None
) -> Result:
    """Divides each row by the running RMS of its length. With `clip`, by that too, and cuts to 1.

    The state is the bias-corrected root: a mean square would overflow at half the exponent.
    """
    decay = jnp.asarray(beta, x.dtype)
    weight = jnp.minimum((1 - decay) / (1 - decay ** state["count"]), 1)
    scale, length = scaled_lengths(x, block)
    newest = jnp.minimum(length / scale, jnp.finfo(x.dtype).max / 2)
    rms = jnp.hypot(root(1 - weight) * state["row_rms"], root(weight) * newest)
    if clip is None:  # The maximum only matters where the RMS has underflowed or saturated.
        divisor = jnp.maximum(rms * scale, root(weight) * length)
    else:
        divisor = jnp.maximum(clip * (rms * scale), length)
    return x * scale * folding.stored(reciprocal(divisor), x), {"row_rms": rms}
