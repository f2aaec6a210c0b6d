"""Stochastic rounding, which lets an array that is stored in 16 bits take small steps.

bfloat16 has eight bits of precision, so rounding to the nearest value discards any change of less
than about 1/400 of an entry. Rounding up with a probability in proportion to the change keeps it on
average.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from hilbert_head._core.rows import Rows


def stochastically_rounded(
    x: Array, dtype: DTypeLike, rows: Rows, count: Array, stream: int
) -> Array:
    """Each entry becomes one of its two neighbours in `dtype`, and keeps its own wider type.

    An entry that `dtype` can hold stays as it is. This uses arithmetic, because on a GPU XLA may
    drop a cast to 16 bits and back. Arrays that are rounded in the same step need a `stream` each.
    """
    return _with_derivative_of(x, _rounded(x, dtype, _random_bits(rows, count, stream))[0])


def rounded_update(
    weights: Array, update: Array, dtype: DTypeLike, rows: Rows, count: Array
) -> tuple[Array, Array]:
    """The change that takes `weights` to a stochastically rounded sum, and an update that makes it.

    Most entries move by one spacing of `dtype` or not at all. If a later stage multiplied that by
    just under 1/2, every entry would be rounded back, and by just over 1/2, none would. So such an
    entry's update is dithered: it is spread evenly over the values that round to the same result.
    A later factor then keeps about its share of the moves, if it is above 1/3.
    """
    bits = _random_bits(rows, count, 0)
    result, spacing = _rounded(weights + update, dtype, bits)
    change, info = result - weights, jnp.finfo(dtype)
    # Sixteenths are exact in 16 bits, unless they underflow. Below a power of two the spacing
    # halves, so there the dither could reach the next value.
    sixteenths = ((15 * (bits & 255) >> 8).astype(jnp.int32) - 7).astype(result.dtype)
    is_safe = jnp.abs(result) > 2**info.nmant * spacing
    is_safe &= spacing >= 16 * float(info.smallest_subnormal)
    dither = jnp.where(is_safe & (jnp.abs(change) == spacing), sixteenths * spacing / 16, 0)
    return change, _with_derivative_of(update, change + dither)


def _rounded(x: Array, dtype: DTypeLike, bits: Array) -> tuple[Array, Array]:
    """One of the two neighbours of `x` in `dtype`, and the spacing between them."""
    narrow, wide = jnp.finfo(dtype), jnp.finfo(x.dtype)
    size = lax.stop_gradient(jnp.maximum(jnp.abs(x), float(narrow.tiny)))
    # The power of two at or just below `size`, and 2 over that. A TPU's division would be inexact.
    exponent = lax.bitcast_convert_type(size, f"int{wide.bits}") >> wide.nmant
    power, inverse = (
        lax.bitcast_convert_type(n << wide.nmant, x.dtype)
        for n in (exponent, 2**wide.nexp - 1 - exponent)
    )
    steps = x * inverse * (0.5 / float(narrow.eps))
    below, uniform = jnp.floor(steps), (bits >> 8).astype(jnp.int32).astype(x.dtype) * 2.0**-24
    chosen = below + (uniform < steps - below)
    return chosen * float(narrow.eps) * power, float(narrow.eps) * power


@jax.custom_jvp
def _with_derivative_of(x: Array, value: Array) -> Array:
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def _random_bits(rows: Rows, count: Array, stream: int) -> Array:
    """32 bits for each entry of the head, from the step, the token and the column.

    So they need no key in the state, and are the same on every mesh, in either orientation, with
    any padding and under any of JAX's settings for random numbers.
    """
    step = _mixed(_mixed(count.astype(jnp.uint32)) + jnp.uint32(stream))
    tokens = jnp.expand_dims(_mixed(step + rows.index.astype(jnp.uint32)), 1 - rows.axis)
    return _mixed(tokens ^ rows.per_column(lax.iota(jnp.uint32, rows.width)))


def _mixed(bits: Array) -> Array:
    """A hash of 32 bits, with the constants of MurmurHash3's finaliser."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return bits ^ (bits >> 16)
