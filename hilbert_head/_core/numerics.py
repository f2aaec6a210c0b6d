"""Arithmetic that stays finite at any scale, never hides a NaN, and has finite derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    """1 / x, or 0 where x is zero, subnormal or infinite.

    A CPU or TPU flushes subnormal numbers to zero. A GPU keeps them, and their reciprocals
    overflow. On TPUs up to v5e a reciprocal can be 198 ulp off (JAX's docs/accuracy.md), which is
    more than the diameter bound allows, so one Newton step follows the division.
    """
    skipped = (jnp.abs(x) < jnp.finfo(x.dtype).tiny) | jnp.isinf(x)
    x = jnp.where(skipped, 1, x)
    estimate = 1 / x
    residual = 1 - x * estimate
    # An estimate that is already good is left alone. The compiler may repeat this step in several
    # kernels and round it differently in each, and they should all get the same number.
    residual = jnp.where(jnp.abs(residual) > 2 * jnp.finfo(x.dtype).eps, residual, 0)
    return jnp.where(skipped, 0, estimate + estimate * residual)


@reciprocal.defjvp
def _reciprocal_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The usual rule forms 1 / x² first, which overflows long before the derivative does.
    result = reciprocal(*primals)
    return result, -(tangents[0] * result) * result


def safe_sqrt(x: Array) -> Array:
    """√x, but 0 at and below 0, where its derivative is 0 too."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def norms(x: Array) -> Array:
    """Norms along the last axis of an array whose squares neither overflow nor underflow."""
    return safe_sqrt(jnp.sum(x * x, axis=-1))


def magnitude(x: Array) -> Array:
    """|x|, with infinity in place of NaN, because `max` can drop a NaN."""
    return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x))


def unit_scale(size: Array) -> Array:
    """The power of two that brings `size` into [1/2, 1), or NaN if `size` is not finite.

    Multiplying by a power of two rounds nothing. The result is a constant to `jax.grad`, and it
    and its reciprocal are both normal numbers, so the very largest sizes only come down to 4.
    """
    info, size = jnp.finfo(size.dtype), lax.stop_gradient(size)
    exponent = jnp.clip(-jnp.frexp(size)[1], info.minexp, -info.minexp)
    bits = (exponent + 1 - info.minexp).astype(f"int{info.bits}") << info.nmant
    return jnp.where(jnp.isfinite(size), lax.bitcast_convert_type(bits, size.dtype), jnp.nan)


def saturated(x: Array) -> Array:
    """A size that may have overflowed, held to where `hypot` of two of them stays finite."""
    return jnp.minimum(x, jnp.finfo(x.dtype).max / 2)


def unscaled(scale: Array, norms: Array) -> Array:
    """The true norms, from `Rows.scaled_norms`."""
    return saturated(norms * reciprocal(scale))


def hypot(a: Array, b: Array) -> Array:
    """√(a² + b²) for a, b ≥ 0. The derivative of `jnp.hypot` is NaN for inputs below 1e-19."""
    scale = unit_scale(jnp.maximum(a, b))
    return safe_sqrt((a * scale) ** 2 + (b * scale) ** 2) * reciprocal(scale)


def clip_factor(norm: Array, limit: ArrayLike) -> Array:
    """The factor that clips a vector of this `norm` to `limit`. It is exactly 1 if that fits."""
    return jnp.where(norm > limit, limit * reciprocal(norm), 1)


def compute_dtype(*arrays: Array) -> np.dtype:
    """The widest type among the arrays and float32."""
    return functools.reduce(jnp.promote_types, (x.dtype for x in arrays), np.dtype("float32"))


def cpu_barrier(x: Any) -> Any:
    """Keeps XLA from fusing across `x` on a CPU, and leaves an accelerator's program as it is."""
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def summand(*factors: Array) -> Array:
    """The product of a head and some `factors`, for one sum over it.

    On a CPU, XLA stores a cast or a broadcast at the head's size if a sum shares it with anything
    else. The barrier gives this sum its own.
    """
    return functools.reduce(jnp.multiply, cpu_barrier(factors))


def when(due: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` if `due`, and else `otherwise`.

    Under `vmap`, `lax.cond` with a batched condition runs both branches on every call. This runs
    `compute` only if some member of the batch is due.

    Keep loops out of `compute`. XLA cannot capture a conditional with a loop inside in a CUDA
    graph, so the host would wait for the GPU to evaluate `due` on every step.
    """
    return lax.cond(
        _any_in_batch(due), lambda: optax.tree.where(due, compute(), otherwise), lambda: otherwise
    )


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: Array) -> Array:
    return flag


@_any_in_batch.def_vmap
def _over_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_in_batch(flags.any()), False
