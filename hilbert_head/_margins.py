"""The room that each diameter bound leaves, so that it still holds after rounding.

Three things can widen an update beyond what exact arithmetic would give:

1. A computed norm is a little off, so a row that seems to fit does not (`norm_error`).
2. Rounding each entry by a relative r moves a row by up to r times its norm. Two rows of norm at
   most L can so move 2 r L apart (`unit_diameter_gain`, `cast_margin`).
3. Near zero, rounding is absolute and no longer relative (`less_underflow`).

Errors of the matrix products need no room, because every bound is enforced after them.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hilbert_head._numerics import reciprocal
from hilbert_head._rows import Rows


def norm_error(width: int, dtype: DTypeLike) -> float:
    """The relative error allowed for in a row's sum of squares, and the few operations after it."""
    return (8 + width**0.5) * float(jnp.finfo(dtype).eps)


def clip_radius(diameter: Array, rows: Rows) -> Array:
    """The norm to clip rows to, so that no two of them are further apart than `diameter`."""
    return 0.5 * jnp.maximum(diameter, 0) * (1 - 3 * norm_error(rows.width, diameter.dtype))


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
