"""How precise each matrix product is, and the room that the bounds leave for rounding.

No other file's precision depends on the device.

Each product names its precision, so `jax.default_matmul_precision` has no effect on an update. The
choice is made for the platform that is compiled for. Only NVIDIA GPUs and TPUs get a lower
precision, and even they take float64 products and all derivatives at full precision.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from hilbert_head._core.numerics import reciprocal, safe_sqrt
from hilbert_head._core.rows import Matmul, Rows


def full(a: Array, b: Array) -> Array:
    """`a @ b` at the precision of the operands' type."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def three_pass(a: Array, b: Array) -> Array:
    """`a @ b` to about 16 bits, from three bfloat16 products."""
    return _by_platform(_split_in_bfloat16, _high_precision, a, b)


def three_pass_symmetric(a: Array, b: Array) -> Array:
    """`three_pass` for `b = a.T`, where one of the three products is the transpose of another."""
    return _by_platform(_split_symmetric, _high_precision, a, b)


def one_pass(a: Array, b: Array, *, round_result: bool = False, bfloat16: bool = False) -> Array:
    """`a @ b` with 16-bit operands, summed in float32. The operands must be of moderate size.

    A GPU gets float16. That has the 11 bits of TF32 at twice its speed, and older GPUs such as the
    T4 have tensor cores for nothing else. A TPU gets bfloat16. With `round_result`, the result is
    stored in 16 bits too, which halves the memory that it takes.

    With `bfloat16`, a GPU gets that type too, so an operand that is stored in it needs no copy.
    """
    gpu, tpu = (functools.partial(_in_16_bits, t, round_result) for t in ("float16", "bfloat16"))
    return _by_platform(tpu if bfloat16 else gpu, tpu, a, b)


def thin(few: Array, head: Array, axis: int) -> Array:
    """The products of a `few` vectors with the head's `axis`, to about 16 bits, one in each row.

    A bfloat16 head is read as it is. A cast or a transpose would make XLA store a wider copy.
    """
    product = functools.partial(
        lax.dot_general,
        dimension_numbers=(((1,), (axis,)), ((), ())),
        preferred_element_type=few.dtype,
    )
    if head.dtype != jnp.bfloat16 or few.dtype != jnp.float32:
        return product(few, head.astype(few.dtype), precision=lax.Precision.HIGHEST)
    both = product(jnp.concatenate(_split(few)), head, precision=lax.Precision.DEFAULT)
    return jnp.add(*jnp.split(both, 2))


@jax.custom_jvp
def for_long_sums(x: Array) -> Array:
    """`x`, for sums over so many entries that their rounding errors average out.

    On an accelerator it is a stored copy in bfloat16, which takes half as long to read.
    """

    def copied(x: Array) -> Array:
        return lax.optimization_barrier(_split(x)[0]).astype(x.dtype)

    if x.dtype != jnp.float32:
        return x
    return lax.platform_dependent(x, cuda=copied, tpu=copied, default=lambda x: x)


for_long_sums.defjvp(lambda primals, tangents: (for_long_sums(*primals), tangents[0]))


def _in_16_bits(dtype: DTypeLike, round_result: bool, a: Array, b: Array) -> Array:
    product = jnp.matmul(
        a.astype(dtype),
        b.astype(dtype),
        precision=lax.Precision.DEFAULT,
        preferred_element_type=dtype if round_result else jnp.float32,
    )
    return product.astype(jnp.float32)


def _high_precision(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGH)


def _split_in_bfloat16(a: Array, b: Array) -> Array:
    """What `Precision.HIGH` means on a TPU. On a GPU it would mean a single TF32 product.

    XLA has this algorithm as `BF16_BF16_F32_X3`, but that does not compile for a GPU older than
    Ampere, and the target's generation is not known while tracing.
    """
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    # One product of three times the depth sums all three. The small terms come first, because a
    # tensor core truncates each term to the precision of the sum so far.
    left = jnp.concatenate([a_low, a_high, a_high], axis=1)
    right = jnp.concatenate([b_high, b_low, b_high], axis=0)
    return _in_16_bits("bfloat16", False, left, right)


def _split_symmetric(a: Array, _: Array) -> Array:
    high, low = _split(a)
    mixed = _in_16_bits("bfloat16", False, high, low.T)
    return mixed + mixed.T + _in_16_bits("bfloat16", False, high, high.T)


def _split(x: Array) -> tuple[Array, Array]:
    """Two bfloat16 arrays whose sum is `x` to 16 bits."""
    high = lax.reduce_precision(x, 8, 7)  # XLA would drop a cast to bfloat16 and back.
    return high.astype("bfloat16"), (x - high).astype("bfloat16")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _by_platform(gpu: Matmul, tpu: Matmul, a: Array, b: Array) -> Array:
    if a.dtype != jnp.float32:
        return full(a, b)
    return lax.platform_dependent(a, b, cuda=gpu, tpu=tpu, default=full)


@_by_platform.defjvp
def _by_platform_jvp(
    gpu: Matmul, tpu: Matmul, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # Tangents can have any size, so float16 would overflow or flush them.
    (a, b), (da, db) = primals, tangents
    return _by_platform(gpu, tpu, a, b), full(da, b) + full(a, db)


# The margins. Three things can widen an update beyond what exact arithmetic would give:
#
# 1. A computed norm is a little off, so a row that seems to fit does not (`norm_error`).
# 2. Rounding each entry by a relative r moves a row by up to r times its norm. Two rows of norm at
#    most L can so move 2 r L apart (`unit_diameter_gain`, `cast_margin`).
# 3. Near zero, rounding is absolute and no longer relative (`less_underflow`).
#
# Errors of the matrix products need no room where a bound is enforced after them. The exception is
# `corrected_norms`.


def norm_error(width: int, dtype: DTypeLike) -> float:
    """The relative error allowed for in a row's sum of squares, and the few operations after it."""
    return (8 + width**0.5) * float(jnp.finfo(dtype).eps)


def clip_radius(diameter: Array, rows: Rows) -> Array:
    """The norm to clip rows to, so that no two of them are further apart than `diameter`."""
    return 0.5 * jnp.maximum(diameter, 0) * (1 - 3 * norm_error(rows.width, diameter.dtype))


def corrected_norms(norms: Array, along: Array, correction: Array, rows: Rows) -> Array:
    """An upper bound on the norm of each row x + `correction` Q, which is never formed.

    x has these `norms`, and the parts `along` the orthonormal rows of Q. Where x lies mostly along
    Q and the correction takes that away, the terms cancel. So the room for error is in proportion
    to their size before they cancel. It covers `thin`, with sums that a tensor core truncates, a Q
    that is orthonormal only to rounding, and the rounding of the row itself.
    """
    error = 2.0**-14 + rows.width * 2.0**-25
    pairs = zip(rows.entries(along), rows.entries(correction), strict=True)
    added = sum(change * (2 * part + (1 + 2 * error) * change) for part, change in pairs)
    return safe_sqrt((1 + 2 * error) * norms**2 + added)


def cast_margin(dtype: DTypeLike, norm_share: float) -> float:
    """The factor that leaves room for a cast to `dtype`.

    `norm_share` is the largest norm of a row as a share of the diameter: 1/2 for rows that were
    clipped, and 1 once they have been centred. The extra 2% covers second-order terms.
    """
    return 1 - 1.02 * norm_share * float(jnp.finfo(dtype).eps)


def safe_scale(factor: Array, diameter: Array, rows: Rows) -> Array:
    """A little less than `factor`: times centred rows of this diameter, it is safe to cast."""
    wanted = less_underflow(factor * diameter, rows)
    return wanted * reciprocal(diameter) * cast_margin(rows.dtype, norm_share=1)


def unit_diameter_gain(diameter: Array, largest_norm: Array, roundoff: float) -> Array:
    """The factor that makes `diameter` at most 1 after a relative rounding of `roundoff`."""
    return reciprocal(diameter + 2 * roundoff * largest_norm)


def less_underflow(diameter: ArrayLike, rows: Rows) -> Array:
    """`diameter`, brought towards zero by as much as absolute rounding could add to it."""
    # float16 has subnormal numbers on every device. The other types may flush theirs to zero.
    spacing = 2.0**-24 if rows.dtype == jnp.float16 else 2.0**-125
    return jnp.sign(diameter) * jnp.maximum(jnp.abs(diameter) - spacing * rows.width**0.5, 0)
