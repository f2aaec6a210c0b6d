"""Scaling the rows to unit norm, or all of them together to a unit diameter."""

from typing import Any

from jax import Array

from hilbert_head._core import options, precision
from hilbert_head._core.leaves import Layout
from hilbert_head._core.numerics import reciprocal, unit_scale
from hilbert_head._core.rows import Rows
from hilbert_head._core.sharding import measure_by_token
from hilbert_head._core.transform import StatelessRule, Transformation, as_transformation
from hilbert_head._geometry import bound, pairs


def normalize_rows(
    *, vocab_axis: int | None = None, vocab_size: int | None = None, replicated: bool = False
) -> Transformation:
    """Scales each row to norm 1. A zero row stays zero.

        out_i = x_i / ‖x_i‖

    Args:
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax transformation that keeps the gradient's sign and takes every leaf for a head. It
        has no state.

    References:
        - Lau and Su, arXiv 2605.18106.

    Examples:
        >>> tx = hh.normalize_rows(vocab_axis=0)
        >>> x = jnp.array([[0.0, 4e-30], [0.0, 0.0]])
        >>> tx.update(x, tx.init(x))[0].round(3).tolist()
        [[0.0, 1.0], [0.0, 0.0]]
    """
    return as_transformation(_UnitRows(), Layout(vocab_axis, vocab_size, replicated))


class _UnitRows(StatelessRule):
    def update(self, x: Array, state: Any, rows: Rows, _: Array) -> tuple[Array, Any]:
        x = rows.mask(x)
        scale, norms = rows.scaled_norms_near(rows.largest_entries(x), x)
        return x * scale * reciprocal(norms), state


def normalize_diameter(
    exact: bool = False,
    *,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Scales the update so that its row diameter is at most 1, rounding included.

        out = x / D,  where D ≥ max ‖x_i - x_j‖

    Rows that are equal but for rounding become zero.

    Args:
        exact: Divide by the diameter itself, instead of by `diameter_bound` in linear time.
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
        >>> tx = hh.normalize_diameter(vocab_axis=0)
        >>> x = jnp.array([[4.0, 0.0], [-4.0, 0.0]])
        >>> tx.update(x, tx.init(x))[0].round(3).tolist()
        [[0.5, 0.0], [-0.5, 0.0]]
    """
    options.flag("exact", exact)
    layout = Layout(vocab_axis, vocab_size, replicated, centres=True)
    return as_transformation(_UnitDiameter(exact), layout)


class _UnitDiameter(StatelessRule):
    exact: bool

    def update(self, x: Array, state: Any, rows: Rows, _: Array) -> tuple[Array, Any]:
        x = rows.mask(x) * unit_scale(rows.peak(x))
        if self.exact:  # The search may pass over a pair that is a little farther apart.
            diameter = measure_by_token(pairs.farthest, x, rows).distance * (1 + 1e-5)
        else:
            diameter = bound.tightest_ball(x, rows).bound
        # Leave room for three roundings: of this result, of a learning rate, and of their product.
        gain = precision.unit_diameter_gain(diameter, rows.max(rows.norms(x)), 2 * rows.eps)
        return x * (gain * ~rows.are_equal(x, rows.eps)), state
