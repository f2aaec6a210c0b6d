"""Dividing each row by the running RMS of its norm, and keeping spikes out of that."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hilbert_head._core import options
from hilbert_head._core.leaves import Head, Layout
from hilbert_head._core.numerics import hypot, reciprocal, safe_sqrt, saturated, unscaled
from hilbert_head._core.rows import Rows, ScaledRows
from hilbert_head._core.transform import Number, Rule, Transformation, as_transformation, zero_count
from hilbert_head._pieces.floor import Floor, estimate_floor
from hilbert_head._pieces.spikes import ORDINARY, compared
from hilbert_head._state import RowRmsState

# The share by which one gradient may raise the mean square. A spike then slows later updates by a
# sixth at most. At a decay of 0.999, it also outweighs what 300 steps forget, so a large batch that
# recurs that often gets its full weight.
_MOST_GROWTH = 0.44
# No batch is this many times the running size because of its length. Such a gradient is a fault.
_FAULT = 1000


def scale_by_row_rms(
    beta: ArrayLike = 0.99,
    clip: ArrayLike | None = 1.5,
    *,
    fisher: bool = False,
    relative_eps: ArrayLike | None = None,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Divides each row by the running RMS of its norm and by `clip`, then clips it to norm 1.

        v_i = beta v_i + (1 - beta) ‖g_i‖²
        r_i = √((v_i + relative_eps² · mean v) / (1 - betaᵗ))
        out = g_i / max(clip · r_i, ‖g_i‖)

    A gradient is a spike if it is more than 4 times the running size, over all rows together, and
    would raise the mean square by more than 44%. It is clipped to that limit, and raises all v_i by
    the same factor. So one spike stalls nothing, and a large batch that recurs gets its weight.
    The state is one float a token.

    Args:
        beta: The decay of the mean square.
        clip: A row of this many times its RMS comes out with norm 1, and no row has a larger one.
            None only divides by the RMS, which leaves a norm of at most 1 / √(1 - beta).
        fisher: Whether to blend each row's Fisher information into ‖g_i‖², as `paced` does. That
            only makes sense if the input is the gradient of a softmax.
        relative_eps: Adam's ε, in units of the RMS over all rows. A row whose gradient stays far
            below that comes out small, where with 0 it comes out as large as any other.
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax transformation that keeps the gradient's sign and takes every leaf for a head. Its
        state is a `RowRmsState`.

    References:
        - A second moment for each row: NorMuon, arXiv 2510.05491.

    Examples:
        >>> tx = hh.scale_by_row_rms(clip=2.0, vocab_axis=0)
        >>> x = jnp.array([[8.0, 0.0], [0.0, 0.125]])
        >>> tx.update(x, tx.init(x))[0].round(3).tolist()
        [[0.5, 0.0], [0.0, 0.5]]
    """
    options.number("beta", beta, below=1)
    options.flag("fisher", fisher)
    relative_eps = options.optional_number("relative_eps", relative_eps)
    if clip is not None:
        options.positive("clip", clip)

    rule = RowRms(beta, clip, fisher, relative_eps)
    return as_transformation(rule, Layout(vocab_axis, vocab_size, replicated))


class Division(NamedTuple):
    """What dividing by the RMS comes to.

    Attributes:
        gain: As in `ScaledRows`.
        row_rms: The new RMS.
        counted: Each row's norm over the floor, which is what this step adds to the RMS.
        finite: Whether the whole gradient is.
    """

    gain: Array
    row_rms: Array
    counted: Array
    finite: Array


class RowRms(Rule[RowRmsState]):
    beta: Number
    clip: Number | None = None
    fisher: bool = False
    relative_eps: Number = 0

    def init(self, head: Head) -> RowRmsState:
        return RowRmsState(zero_count(), head.zeros_per_row())

    def update(
        self, grad: Array, state: RowRmsState, rows: Rows, _: Array
    ) -> tuple[Array, RowRmsState, Array]:
        x, by_rms = self.divide(grad, state.row_rms, state.count, rows)
        return grad * x.scale * x.gain, state._replace(row_rms=by_rms.row_rms), by_rms.finite

    def divide(
        self, grad: Array, row_rms: Array, count: Array, rows: Rows
    ) -> tuple[ScaledRows, Division]:
        scale, norms = rows.scaled_norms(grad.astype(rows.dtype))
        floor = estimate_floor(grad, scale, norms, rows) if self.fisher else None
        by_rms = self.division(scale, norms, floor, row_rms, count, rows)
        return ScaledRows(grad, scale, norms, by_rms.gain), by_rms

    def division(
        self,
        scale: Array,
        norms: Array,
        floor: Floor | None,
        row_rms: Array,
        count: Array,
        rows: Rows,
    ) -> Division:
        """`divide`, from the rows' `scaled_norms` alone.

        The state holds the bias-corrected root, as a mean square would overflow at norms of 1e19.
        """
        newest, known = unscaled(scale, norms), jnp.abs(row_rms)
        peak, known_peak, unmarked_peak = rows.peaks(newest, known, jnp.maximum(row_rms, 0))
        finite = jnp.isfinite(peak)
        if floor is not None:
            newest, peak = floor.under(newest, peak), floor.under(peak, peak)
        against = compared(newest, known, peak, rows)

        # The first gradient that is not zero has nothing to be compared with, so the next one
        # judges it. Where that is not step 2, a minus sign on every row's RMS marks the wait.
        marked = unmarked_peak == 0
        in_doubt = marked | (count == 2)
        restarts = (against.old == 0) | (in_doubt & against.fell(ORDINARY))
        waits = ((against.old == 0) & (count > 1)) | (in_doubt & (against.new == 0))

        decay = jnp.asarray(self.beta, norms.dtype)
        weight = jnp.minimum((1 - decay) / (1 - decay**count), 1)  # Of this step, in the average.
        weight = jnp.where(restarts, 1, weight)
        limit = jnp.maximum(ORDINARY, jnp.sqrt(_MOST_GROWTH / weight))
        spike = against.rose(limit)
        # A spike says nothing reliable about any one row, so it raises all of them alike.
        counted = jnp.where(spike, saturated(limit * known), newest)
        average = hypot(safe_sqrt(1 - weight) * known, safe_sqrt(weight) * counted)
        # A token that `adapt_state` added has no history, and minus a typical RMS marks that.
        added = (row_rms < 0) & ~marked
        row_rms = jnp.where(added, rows.mask(jnp.maximum(known, counted)), average)

        # Until the RMS has caught up, a spike is scaled down as a whole: to the limit, or if it is
        # a fault, to the usual size.
        to_limit = saturated(row_rms * jnp.maximum(against.ratio(_FAULT) / limit, 1))
        to_usual = known * reciprocal(known_peak) * peak
        size = jnp.where(against.rose(_FAULT), to_usual, to_limit)
        size = jnp.where(spike & added, newest, size)
        floored = _with_floor(size, self.relative_eps, rows)
        if self.clip is None:
            # A mean of squares is at least its newest term. That must also hold with the Fisher
            # information blended in, and where the RMS has underflowed or saturated.
            divisor = jnp.maximum(floored * scale, safe_sqrt(weight) * norms)
        else:
            divisor = jnp.maximum(self.clip * (floored * scale), norms)
        return Division(reciprocal(divisor), jnp.where(waits, -row_rms, row_rms), newest, finite)


def _with_floor(row_rms: Array, relative_eps: Number, rows: Rows) -> Array:
    """√(r² + relative_eps² · mean r²) for each row's RMS r, without squaring an r of any size."""
    if isinstance(relative_eps, int | float) and relative_eps == 0:
        return row_rms
    return hypot(row_rms, saturated(relative_eps * rows.rms(row_rms)))
