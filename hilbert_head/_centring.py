"""Whether to subtract an update's mean row."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hilbert_head._numerics import unit_scale
from hilbert_head._rows import Rows

# The rows of a softmax's gradient add up to zero but for rounding. A backward pass in bfloat16
# leaves each column with a sum of a few thousandths of its norm.
_ROUNDING = 0.02
# A few columns show that as well as all of them do, and save a pass over the head. A narrow head is
# read whole, since on a mesh those columns could be more than a device's share of it.
_COLUMNS, _NARROW = 16, 256


def should_centre(center: bool | None, grad: Array, rows: Rows) -> Array | bool:
    """The user's choice, or else whether the gradient shows that centring loses nothing.

    A shift that all rows share changes the loss by its product with the sum of the gradient's rows.
    That sum is zero for the whole of an untied head. It is not for a tied embedding, for a part of
    a softmax, for a single output, or under a soft-cap or a z-loss. A row whose gradient is zero
    may have been frozen by the user, and centring would move it.
    """
    if center is not None:
        return center
    grad = lax.stop_gradient(rows.mask(grad))
    row_norms = rows.true_norms(grad)
    if rows.width > _NARROW:
        grad = jnp.take(grad, np.arange(_COLUMNS), 1 - rows.axis, mode="clip")
    sample = grad * unit_scale(rows.peak(row_norms))
    sums_to_zero = rows.sum(sample) ** 2 < _ROUNDING**2 * rows.sum(sample**2)
    return sums_to_zero.all() & (rows.mask(row_norms, 1) > 0).all()


def mean_row(update: Array, rows: Rows, centre: Array | bool) -> Array:
    """What to subtract from each row: their mean if `centre`, and else zero."""
    return (
        jnp.zeros((), update.dtype) if centre is False else jnp.where(centre, rows.mean(update), 0)
    )
