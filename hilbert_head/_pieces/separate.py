"""`separate_rows`, which pushes the closest rows apart."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hilbert_head._core import options
from hilbert_head._core.leaves import Head, Layout
from hilbert_head._core.numerics import reciprocal, unit_scale
from hilbert_head._core.rows import Rows
from hilbert_head._core.sharding import map_by_token
from hilbert_head._core.transform import Number, Rule, Transformation, as_transformation, zero_count
from hilbert_head._geometry import separation
from hilbert_head._state import SeparateRowsState


def separate_rows(
    max_shift: ArrayLike = 0.3,
    exact: bool = False,
    seed: int = 0,
    *,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Raises closest / farthest row distance: pushes near rows apart and pulls the farthest in.

        raise min ‖y_i - y_j‖ / max ‖y_i - y_j‖,  with ‖y_i - x_i‖ ≤ max_shift · max ‖x_j‖

    Args:
        max_shift: No row moves further than this times the largest row norm. 0 is the identity.
        exact: Ascend on all pairs, in time V², instead of on a sample of them, in time V.
        seed: With the step count, fixes the random directions.
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax transformation that keeps the gradient's sign and takes every leaf for a head. Its
        state is a `SeparateRowsState`.

    References:
        - Somasundaram, *Toward a First-Principles Update Geometry for the Language-Model Head*,
          arXiv 2608.22253v1.

    Examples:
        >>> tx = hh.separate_rows(0.3, vocab_axis=0)
        >>> twins = jnp.array([[1.0, 0.0], [1.0, 0.0], [-1.0, 0.0]])
        >>> apart, _ = tx.update(twins, tx.init(twins))
        >>> bool(hh.closest_pair(apart, vocab_axis=0).distance > 0.5)
        True
    """
    options.number("max_shift", max_shift, below=separation.LARGEST_SHIFT)
    options.flag("exact", exact)
    options.number("seed", seed, below=2**31, integer=True)
    rule = _Separate(max_shift, exact, jnp.asarray(seed))
    return as_transformation(rule, Layout(vocab_axis, vocab_size, replicated))


class _Separate(Rule[SeparateRowsState]):
    max_shift: Number
    exact: bool
    seed: Array

    def init(self, head: Head) -> SeparateRowsState:
        return SeparateRowsState(zero_count())

    def update(
        self, x: Array, state: SeparateRowsState, rows: Rows, _: Array
    ) -> tuple[Array, SeparateRowsState]:
        return map_by_token(_separated, rows.mask(x), rows, rule=self, count=state.count), state


def _separated(x: Array, rows: Rows, *, rule: _Separate, count: Array) -> Array:
    scale, largest = unit_scale(rows.peak(x)), jnp.finfo(x.dtype).max
    shift = separation.shift(
        x * scale, rows, rule.max_shift, rule.seed, count, exact=rule.exact, roundoff=rows.eps / 2
    )
    return jnp.clip(x + shift * reciprocal(scale), -largest, largest)
