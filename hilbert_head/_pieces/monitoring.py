"""The bound that `monitor=True` records, for an optimizer that clips its rows."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from hilbert_head._core import precision
from hilbert_head._core.numerics import reciprocal
from hilbert_head._core.rows import Rows
from hilbert_head._geometry import bound


def diameter_bound(norms: Array, radius: Array | float, guarantee: Array, rows: Rows) -> Array:
    """For rows of these `norms`, where two opposite ones of norm `radius` have this `guarantee`.

    No two rows are further apart than the two longest are from the origin, and centring changes
    nothing. As a share of the guarantee, the result inherits the guarantee's room for rounding.
    """
    share = bound.two_largest(norms.ravel(), rows) * reciprocal(jnp.asarray(2 * radius))
    return jnp.minimum(share, 1) * jnp.abs(guarantee)


def after_shift(state: Any, shift: Array, rows: Rows) -> Any:
    """`Rule.after_shift`, which widens the state's `diameter_bound` if it has one."""
    if getattr(state, "diameter_bound", None) is None:
        return state
    widening = bound.two_largest(rows.norms(rows.mask(shift)).ravel(), rows)
    margin = 1 + precision.norm_error(rows.width, shift.dtype) + rows.eps
    return state._replace(diameter_bound=state.diameter_bound + margin * widening)
