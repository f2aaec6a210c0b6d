"""Row-wise arithmetic that survives any finite scale and never hides a NaN.

Only elementwise operations and reductions appear here, so the compiler can run these functions on
a matrix sharded in any way. Padding rows are zero on the way in and on the way out.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from hilbert_head.geometry.share import Share


def matmul(a: Array, b: Array) -> Array:
    """A full-precision product, whatever the device's or the user's default."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def magnitude(x: Array) -> Array:
    """|x|, with infinity for NaN, which `max` may drop."""
    return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x))


def peak(x: Array, share: Share) -> Array:
    """The largest magnitude in the matrix: infinite unless all of it is finite."""
    x = share.stored(x)
    return share.max(magnitude(jnp.abs(x).max() + jnp.sum(0 * x)))


def inverse_scale(top: Array) -> Array:
    """A power of two that brings `top` near 1 without rounding; NaN for an infinite `top`."""
    info = jnp.finfo(top.dtype)
    exponent = jnp.clip(-jnp.frexp(top)[1], info.minexp, -info.minexp)
    bits = (exponent + 1 - info.minexp).astype(f"int{info.bits}") << info.nmant
    return jnp.where(jnp.isfinite(top), lax.bitcast_convert_type(bits, top.dtype), jnp.nan)


def reciprocal(x: Array) -> Array:
    """1 / x, but 0 at 0."""
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))


def norms(x: Array) -> Array:
    """(n,) row lengths of a matrix that is already scaled."""
    squared = jnp.sum(x * x, axis=-1)
    # The `where` keeps XLA:CPU from fusing the root into the sum, which runs 20 times slower.
    return jnp.sqrt(jnp.where(squared < 0, 0, squared))


def scaled_norms(x: Array) -> tuple[Array, Array]:
    """(n, 1) columns `scale` and `norm`, such that each row's length is `norm / scale`."""
    scale = inverse_scale(jnp.abs(x).max(axis=1, keepdims=True))
    return scale, norms(x * scale)[:, None]


def mean_row(x: Array, share: Share) -> Array:
    return share.sum(x.sum(axis=0)) / jnp.asarray(share.count, x.dtype)


def is_flat(x: Array, share: Share, eps: ArrayLike) -> Array:
    """Whether all rows are equal but for rounding of relative size `eps`."""
    tokens = int(share.transposed)
    high = share.max(share.stored(share.mask(x, -jnp.inf)).max(tokens))
    low = share.min(share.stored(share.mask(x, jnp.inf)).min(tokens))
    return (high / 4 - low / 4).max() <= eps * jnp.maximum(high, -low).max()


def center(x: Array, share: Share, eps: ArrayLike) -> Array:
    """Subtracts the mean row, and leaves no rounding residue for a later stage to enlarge.

    Rows that are equal to within `eps` become exactly zero. A mean that is zero to within `eps`, as
    a softmax gradient's is, stays in: subtracting it would swamp the rows of rare tokens.
    """
    scale = inverse_scale(peak(x, share))
    x = x * scale
    mean = mean_row(x, share)
    rest = mean_row(share.mask(x - mean), share)
    matters = jnp.abs(mean + rest).max() > eps * mean_row(jnp.abs(x), share).max() / 2
    centred = x - matters * mean - matters * rest
    return share.mask(centred * jnp.where(is_flat(x, share, eps), 0 * scale, 1 / scale))


def unit_rows(x: Array) -> Array:
    scale, norm = scaled_norms(x)
    return x * scale * reciprocal(norm)


def clip_by_row_rms(
    x: Array, rms: Array, count: Array, beta: ArrayLike, clip: ArrayLike
) -> tuple[Array, Array]:
    """Updates the bias-corrected (n, 1) `rms` of row lengths, and scales rows into the unit ball.

    The state is the root, not the mean square, which would overflow at half the exponent.
    """
    decay = jnp.asarray(beta, x.dtype)
    weight = jnp.minimum((1 - decay) / (1 - decay**count), 1)
    scale, norm = scaled_norms(x)
    length = jnp.minimum(norm / scale, jnp.finfo(x.dtype).max / 2)
    rms = jnp.hypot(jnp.sqrt(1 - weight) * rms, jnp.sqrt(weight) * length)
    return x * scale * reciprocal(jnp.maximum(clip * (rms * scale), norm)), rms
