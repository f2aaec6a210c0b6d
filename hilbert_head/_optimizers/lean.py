"""`lean`, the head optimizer that keeps no V × d state and no d × d matrix."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import optax
from jax import Array, lax

from hilbert_head._core import options, precision, projection
from hilbert_head._core.leaves import Head, Layout
from hilbert_head._core.numerics import clip_factor, reciprocal, safe_sqrt, when
from hilbert_head._core.rows import Rows
from hilbert_head._core.transform import (
    Rule,
    Transformation,
    as_transformation,
    zero_count,
    zero_figure,
)
from hilbert_head._pieces import directions, stepping
from hilbert_head._pieces.floor import Floor, estimate_floor
from hilbert_head._pieces.row_rms import RowRms
from hilbert_head._state import LeanState

# studies/lean.md has what each of these constants buys.
CLIP = 8.0
_ROW_RMS = RowRms(0.999)
_BETA = 0.8
_BOOST, _MEMORY, _ONE_WAY = 3.0, 0.95, 0.9
_FIRST_REFRESHES, _EVERY, _LEAST_WEIGHT = 8, 32, 0.2


def lean(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    monitor: bool = False,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """A head optimizer with eight numbers of state a token. It takes AdamW's learning rate.

    With g_i the gradient's row for token i, and d the hidden size, each step computes

        y_i      = g_i D / r_i          r_i is the running RMS of ‖g_i D‖, over `paced`'s floor
        c_i      = y_i Qᵀ               its parts along four directions, the rows of Q
        slow_i   = 0.8 slow_i + 0.2 c_i
        u_i      = f_0 (y_i - c_i Q) + (f · slow_i) Q + boost_i c_i1 Q_1, clipped to norm 8
        update   = -learning_rate · √d · u

    D has a gain for each column, and f one for each direction, with f_0 for all the others. Each
    gain is the damped inverse root of a share of the energy, so together they whiten the hidden
    axis. They, Q and the floor are estimated on the first 8 steps, and then on every 32nd.

    The first direction is close to the mean hidden state, and whitening damps it most. But that is
    where a new token's row has to go. So a token that the model keeps predicting too seldom, whose
    recent c_i1 nearly all have one sign, gets a `boost` of up to 3 along it.

    No two rows of an update are further apart than 16 · √d · `learning_rate`, rounding included, so
    no log-odds changes by more than that times the hidden state's norm. A rare token gets most of
    its update at once, so single steps do change a log-odds by more than AdamW's do.

    It never centres an update, so a tied head needs no option. A spike does not stall later
    updates. A NaN or an infinity makes one update NaN, and leaves the state as it was. A head that
    is stored in 16 bits is rounded stochastically, which needs `params`.

    Args:
        learning_rate: The learning rate or schedule that you would give AdamW.
        weight_decay: Decoupled decay, times the learning rate as in AdamW. The bound excludes it.
        monitor: Whether to record a bound on each update's diameter, for `read_geometry`. It
            counts the weight decay and a 16-bit head's rounding too.
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax optimizer that takes every leaf for a head, so route the head to it with
        `head_labels`, or use `lean_adamw`. Its state is a `LeanState`.

    References:
        - Somasundaram et al., *Toward a First-Principles Update Geometry for the Language-Model
          Head*, arXiv 2608.22253v2.
        - One step of subspace iteration at a time: PowerSGD, arXiv 1905.13727.
        - A second moment for each row: NorMuon, arXiv 2510.05491.

    Examples:
        >>> tx = hh.lean(0.01)
        >>> grads = {"kernel": jax.random.normal(jax.random.key(0), (16, 100))}
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> bool(0.03 < hh.diameter(updates["kernel"], vocab_axis=1) <= 16 * 4 * 0.01)
        True
    """
    options.schedule("learning_rate", learning_rate)
    options.flag("monitor", monitor)
    layout = Layout(vocab_axis, vocab_size, replicated)
    return as_transformation(_Lean(monitor), layout, learning_rate, weight_decay)


class _Estimates(NamedTuple):
    """The fields of `LeanState` that only a refresh changes."""

    refreshes: Array
    period: Array
    floor: Array
    columns: Array
    column_gains: Array
    basis: Array
    energy: Array
    gains: Array
    skew: Array

    @classmethod
    def of(cls, state: LeanState) -> Self:
        return cls(*(getattr(state, name) for name in cls._fields))


class _Lean(Rule[LeanState]):
    monitor: bool

    holds = ("velocity", *_Estimates._fields)
    after_shift = staticmethod(stepping.after_shift)

    def init(self, head: Head) -> LeanState:
        width, rank, zero = head.width, min(directions.RANK, head.width), head.zero()
        return LeanState(
            count=zero_count(),
            row_rms=head.zeros_per_row(),
            velocity=head.zeros_per_row(rank),
            drift=head.zeros_per_row(),
            travel=head.zeros_per_row(),
            variance=head.zeros_per_row(),
            refreshes=jnp.broadcast_to(zero, 1),
            period=jnp.broadcast_to(zero, 1).astype(jnp.int32),
            floor=jnp.broadcast_to(zero, len(Floor._fields)),
            columns=jnp.broadcast_to(zero, width),
            column_gains=jnp.broadcast_to(zero, width),
            basis=jnp.broadcast_to(zero, (rank, width)),
            energy=jnp.broadcast_to(zero, rank),
            gains=jnp.broadcast_to(zero, rank + 1),
            skew=jnp.broadcast_to(zero, 1),
            cut_share=zero_figure() if self.monitor else None,
            diameter_bound=zero_figure() if self.monitor else None,
        )

    def update(
        self, grad: Array, state: LeanState, rows: Rows, learning_rate: Array
    ) -> tuple[Array, LeanState, Array]:
        stored = grad.astype(rows.dtype)
        # A refresh stays due until a gradient serves for it, as zeros may come at a fixed period.
        due = (state.refreshes < _FIRST_REFRESHES) | (state.period != _period(state))
        estimates = when(due[0], lambda: _refreshed(stored, state, rows), _Estimates.of(state))
        state = state._replace(**estimates._asdict())

        # Read the gradient, for each row's norm and its parts along the directions. Everything from
        # here to the update itself has a few numbers a row.
        scale, norms = projection.scaled_norms(stored, state.column_gains, rows)
        along = projection.projected(stored, state.basis * state.column_gains, scale, rows)
        floor = Floor(*state.floor)
        by_rms = _ROW_RMS.division(scale, norms, floor, state.row_rms, state.count, rows)
        along, norms = along * by_rms.gain, norms * by_rms.gain

        first = rows.entries(along)[0]
        floored = by_rms.counted * scale * by_rms.gain * reciprocal(norms)
        boost, state = _boost(first, floored, state)
        velocity = _BETA * state.velocity + (1 - _BETA) * along
        velocity = jnp.where(by_rms.finite, velocity, state.velocity)
        is_first = rows.per_column(jnp.arange(len(state.basis)) == 0)
        wanted = rows.per_column(state.gains[:-1]) * velocity + boost * first * is_first

        # u is the whole row times the gain of the rest, with its parts along Q corrected.
        rest = state.gains[-1]
        correction = wanted - rest * along
        lengths = precision.corrected_norms(rest * norms, rest * along, correction, rows)
        applied = clip_factor(lengths, CLIP)
        step = applied * stepping.step_size(learning_rate, CLIP, rows)
        update = grad * scale * rows.per_column(state.column_gains) * (step * rest * by_rms.gain)
        update += projection.expanded(step * correction, state.basis, rows)

        if self.monitor:
            found = stepping.diameter_bound(applied * lengths / CLIP, learning_rate, CLIP, rows)
            state = state._replace(cut_share=rows.share(lengths > CLIP), diameter_bound=found)
        return update, state._replace(row_rms=by_rms.row_rms, velocity=velocity), by_rms.finite


def _boost(first: Array, floored: Array, state: LeanState) -> tuple[Array, LeanState]:
    """Each row's extra gain along the first direction, where its part is `first`.

    `floored` is how much the floor enlarges each row's norm, and so the noise that is expected.
    """
    drift = _MEMORY * state.drift + first
    travel = _MEMORY * state.travel + jnp.abs(first)
    variance = _MEMORY**2 * state.variance + (floored * first) ** 2

    # The drift must stand out from the noise, and must have met nearly no gradient against it.
    # Without that second condition the boost overshoots at a high learning rate.
    z_squared = drift**2 * reciprocal(variance)
    significant = z_squared**2 / (z_squared**2 + 4)
    one_way = jnp.clip((jnp.abs(drift) * reciprocal(travel) - _ONE_WAY) / (1 - _ONE_WAY), 0, 1)
    # The rows of the tokens that occur are the outliers, so the skew has their sign.
    too_unlikely = drift * state.skew[0] > 0
    # Where the first direction has nearly all the energy, a small step along it is a large one.
    room = jnp.minimum(safe_sqrt(reciprocal(state.energy[0]) - 1), 1)
    boost = _BOOST * room * significant * one_way * too_unlikely
    return boost, state._replace(drift=drift, travel=travel, variance=variance)


def _period(state: LeanState) -> Array:
    return (state.count[None] + 1) // _EVERY


def _refreshed(grad: Array, state: LeanState, rows: Rows) -> _Estimates:
    """The estimates, with this gradient averaged in. One that is zero or not finite is left out."""
    old = _Estimates.of(state)
    fresh, weight = old.refreshes == 0, jnp.maximum(1 / (old.refreshes + 1), _LEAST_WEIGHT)

    def averaged(before: Array, now: Array) -> Array:
        return (1 - weight) * before + weight * now

    scale, norms = projection.scaled_norms(grad, jnp.where(fresh, 1, old.column_gains), rows)
    floor = estimate_floor(grad, scale, norms, rows)
    gain = _ROW_RMS.division(scale, norms, floor, state.row_rms, state.count, rows).gain

    squares = projection.column_squares(grad, scale * gain, rows)
    columns = averaged(old.columns, squares * reciprocal(squares.sum()))
    column_gains = directions.column_gains(columns)

    # With R = yᵀy / ‖y‖², this finds Q R. The old directions stand for the earlier gradients' R.
    basis = jnp.where(fresh, directions.random_basis(old.basis), old.basis)
    along = projection.projected(grad, basis * column_gains, scale, rows) * gain
    product = projection.combined(grad, along * scale * gain, rows) * column_gains
    product *= reciprocal(jnp.sum(squares * column_gains**2))
    basis, energy = directions.iterated(basis, averaged(old.energy[:, None] * basis, product))

    new = _Estimates(
        refreshes=old.refreshes + 1,
        period=_period(state),
        floor=jnp.stack(floor),
        columns=columns,
        column_gains=column_gains,
        basis=basis,
        energy=energy,
        gains=directions.direction_gains(energy, rows.width),
        skew=averaged(old.skew, rows.mean(rows.entries(along)[0] ** 3).ravel()),
    )
    # Without the barrier XLA would read the old arrays as it overwrites them, and so copy them.
    new, usable = lax.optimization_barrier((new, squares.sum() > 1e-30))
    return optax.tree.where(usable, new, old)
