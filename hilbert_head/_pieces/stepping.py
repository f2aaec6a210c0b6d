"""An optimizer's last stage: rows of bounded norm become an update, whose bound is recorded."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from hilbert_head._core import precision
from hilbert_head._core.rows import Rows
from hilbert_head._core.transform import Number
from hilbert_head._geometry import bound


def step_size(learning_rate: Array, clip: Number, rows: Rows) -> Array:
    """The factor that makes an update of rows with a norm of at most `clip`.

    AdamW's entries have size 1, so its rows have norm √d. That makes the learning rate AdamW's.
    """
    diameter = jnp.asarray(2 * clip, learning_rate.dtype)
    return precision.safe_scale(-learning_rate * rows.width**0.5, diameter, rows)


def diameter_bound(shares: Array, learning_rate: Array, clip: Number, rows: Rows) -> Array:
    """For an update whose rows have these `shares` of the largest norm that they may have.

    No two rows are further apart than the two longest are from the origin, and centring changes
    nothing. As a share of the guarantee, the result inherits the guarantee's room for rounding.
    """
    guarantee = jnp.abs(learning_rate) * rows.width**0.5 * (2 * clip)
    return jnp.minimum(bound.two_largest(shares.ravel(), rows) / 2, 1) * guarantee


def after_shift(state: Any, shift: Array, rows: Rows) -> Any:
    """`Rule.after_shift`, which widens the state's `diameter_bound` if it has one."""
    if getattr(state, "diameter_bound", None) is None:
        return state
    widening = bound.two_largest(rows.norms(rows.mask(shift)).ravel(), rows)
    margin = 1 + precision.norm_error(rows.width, shift.dtype) + rows.eps
    return state._replace(diameter_bound=state.diameter_bound + margin * widening)
