"""Matrix products at three precisions. No other file's arithmetic depends on the device.

Each product names its precision, so `jax.default_matmul_precision` has no effect on an update. The
choice is made for the platform that is compiled for. Only NVIDIA GPUs and TPUs get a lower
precision, and even they take float64 products and all derivatives at full precision.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

Matmul: TypeAlias = Callable[[Array, Array], Array]


def full(a: Array, b: Array) -> Array:
    """`a @ b` at the precision of the operands' type."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def three_pass(a: Array, b: Array) -> Array:
    """`a @ b` to about 16 bits, from three bfloat16 products."""
    return _by_platform(_split_in_bfloat16, _high_precision, a, b)


def three_pass_symmetric(a: Array, b: Array) -> Array:
    """`three_pass` for `b = a.T`, where one of the three products is the transpose of another."""
    return _by_platform(_split_symmetric, _high_precision, a, b)


def one_pass(a: Array, b: Array, *, round_result: bool = False) -> Array:
    """`a @ b` with 16-bit operands, summed in float32. The operands must be of moderate size.

    A GPU gets float16. That has the 11 bits of TF32 at twice its speed, and older GPUs such as the
    T4 have tensor cores for nothing else. A TPU gets bfloat16. With `round_result`, the result is
    stored in 16 bits too, which halves the memory that it takes.
    """
    gpu, tpu = (functools.partial(_in_16_bits, t, round_result) for t in ("float16", "bfloat16"))
    return _by_platform(gpu, tpu, a, b)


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
