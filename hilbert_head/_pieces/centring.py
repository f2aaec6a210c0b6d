"""Subtracting the mean row, and deciding whether to."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hilbert_head._core.leaves import Layout
from hilbert_head._core.numerics import reciprocal, unit_scale
from hilbert_head._core.rows import Rows
from hilbert_head._core.transform import StatelessRule, Transformation, as_transformation

# The rows of a softmax's gradient add up to zero but for rounding. A backward pass in bfloat16
# leaves each column with a sum of a few thousandths of its norm.
_ROUNDING = 0.02
# A few columns show that as well as all of them do, and save a pass over the head. A narrow head is
# read whole, since on a mesh those columns could be more than a device's share of it.
_COLUMNS, _NARROW = 16, 256


def should_centre(center: bool | None, grad: Array, row_norms: Array, rows: Rows) -> Array | bool:
    """The user's choice, or else whether the gradient shows that centring loses nothing.

    A shift that all rows share changes the loss by its product with the sum of the gradient's rows.
    That sum is zero for the whole of an untied head. It is not for a tied embedding, for a part of
    a softmax, for a single output, or under a soft-cap or a z-loss. A row whose gradient is zero
    may have been frozen by the user, and centring would move it.
    """
    if center is not None:
        return center
    sample = lax.stop_gradient(grad).astype(rows.dtype)
    if rows.width > _NARROW:
        sample = jnp.take(sample, np.arange(_COLUMNS), 1 - rows.axis, mode="clip")
    sample *= unit_scale(rows.peak(row_norms))
    sums_to_zero = rows.sum(sample) ** 2 < _ROUNDING**2 * rows.sum(sample**2)
    return sums_to_zero.all() & (rows.mask(row_norms, 1) > 0).all()


def mean_row(update: Array, rows: Rows, centre: Array | bool) -> Array:
    """What to subtract from each row: their mean if `centre`, and else zero."""
    return (
        jnp.zeros((), update.dtype) if centre is False else jnp.where(centre, rows.mean(update), 0)
    )


def center_rows(
    *, vocab_axis: int | None = None, vocab_size: int | None = None, replicated: bool = False
) -> Transformation:
    """Subtracts the mean row, which softmax ignores.

        out_i = x_i - (x_1 + ... + x_V) / V

    It leaves no rounding error for a later stage to enlarge: rows that are equal but for rounding
    become zero, and a mean that is zero but for rounding is left in.

    Args:
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax transformation that keeps the gradient's sign and takes every leaf for a head. It
        has no state.

    References:
        - Somasundaram et al., *Toward a First-Principles Update Geometry for the Language-Model
          Head*, arXiv 2608.22253v2.

    Examples:
        >>> tx = hh.center_rows(vocab_axis=0)
        >>> x = jnp.array([[1.0, 5.0], [3.0, 5.0]])
        >>> tx.update(x, tx.init(x))[0].tolist()
        [[-1.0, 0.0], [1.0, 0.0]]
    """
    layout = Layout(vocab_axis, vocab_size, replicated, centres=True)
    return as_transformation(_Centre(), layout)


class _Centre(StatelessRule):
    def update(self, x: Array, state: Any, rows: Rows, _: Array) -> tuple[Array, Any]:
        scale = unit_scale(rows.peak(x))
        x = rows.mask(x) * scale
        mean = rows.mean(x)
        correction = rows.mean(x - mean)
        # A softmax gradient's mean is rounding error. Subtracting it would swamp rare tokens' rows.
        matters = jnp.abs(mean + correction).max() > rows.eps * rows.mean(jnp.abs(x)).max() / 2
        centred = x - matters * mean - matters * correction
        return centred * (reciprocal(scale) * ~rows.are_equal(x, rows.eps)), state
