"""Dividing each row by the running RMS of its norm, and keeping spikes out of that."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hilbert_head._core import options
from hilbert_head._core.leaves import Head, Layout
from hilbert_head._core.numerics import hypot, reciprocal, safe_sqrt, saturated, unit_scale
from hilbert_head._core.rows import Rows, ScaledRows
from hilbert_head._core.transform import Number, Rule, Transformation, as_transformation, zero_count
from hilbert_head._state import RowRmsState

# A gradient that is more than this many times the running size is a spike. It enters the state as
# if it were just this large. One spike then leaves little trace, and a lasting rise of the
# gradient's scale is still followed, by a factor on every step.
SPIKE = 4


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

    A gradient of more than 4 times the running size, over all rows together, is a spike. It is
    divided by its own size, and raises each v_i only as much as a gradient of 4 times would.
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


class RowRms(Rule[RowRmsState]):
    beta: Number
    clip: Number | None = None
    fisher: bool = False
    relative_eps: Number = 0

    def init(self, head: Head) -> RowRmsState:
        return RowRmsState(zero_count(), head.zeros_per_row())

    def update(
        self, grad: Array, state: RowRmsState, rows: Rows, _: Array
    ) -> tuple[Array, RowRmsState]:
        x, row_rms = self.divide(grad, state.row_rms, state.count, rows)
        return x.multiplied_out(rows), state._replace(row_rms=row_rms)

    def divide(
        self, x: Array, row_rms: Array, count: Array, rows: Rows, sizes: Array | None = None
    ) -> tuple[ScaledRows, Array]:
        """The divided rows, and their new RMS. `sizes` is for `Rows.scaled_norms`.

        The state holds the bias-corrected root, as a mean square would overflow at norms of 1e19.
        """
        scale, norms = rows.scaled_norms(rows.mask(x), sizes)
        newest, known = saturated(norms * reciprocal(scale)), jnp.abs(row_rms)
        if self.fisher:
            newest = _with_fisher_information(newest, rows)
        spikes = find_spikes(newest, known, count, rows)

        decay = jnp.asarray(self.beta, x.dtype)
        weight = jnp.minimum((1 - decay) / (1 - decay**count), 1)  # Of this step, in the average.
        weight = jnp.where(spikes.first, 1, weight)
        # A spike says nothing reliable about any one row, so it raises all of them alike.
        counted = jnp.where(spikes.now, saturated(SPIKE * known), newest)
        average = hypot(safe_sqrt(1 - weight) * known, safe_sqrt(weight) * counted)
        # A token that `adapt_state` added has no history, and minus a typical RMS marks that.
        row_rms = jnp.where(row_rms < 0, rows.mask(jnp.maximum(known, counted)), average)

        floored = _with_floor(jnp.where(spikes.now, newest, row_rms), self.relative_eps, rows)
        if self.clip is None:
            # A mean of squares is at least its newest term. That must also hold with the Fisher
            # information blended in, and where the RMS has underflowed or saturated.
            divisor = jnp.maximum(floored * scale, safe_sqrt(weight) * norms)
        else:
            divisor = jnp.maximum(self.clip * (floored * scale), norms)
        return ScaledRows(x, scale, norms, reciprocal(divisor)), row_rms


class Spikes(NamedTuple):
    """Whether this step's gradient is a spike, and whether the run's first one was."""

    now: Array
    first: Array


def find_spikes(newest: Array, running: Array, count: Array, rows: Rows) -> Spikes:
    """Compares two sizes of each row, by their sums of squares. All zeros compare with nothing.

    The first gradient has nothing to be compared with, so the second step judges it.
    """
    scale, tiny = unit_scale(rows.peak(newest)), jnp.finfo(newest.dtype).tiny
    both = jnp.concatenate([newest, running], 1 - rows.axis)  # One reduction serves both.
    # The running sum may overflow, which still compares rightly, but must not underflow to zero.
    new, old = rows.sum((both * scale) ** 2 + tiny * (both > 0)).ravel()
    return Spikes(
        now=(new > SPIKE**2 * old) & (old > 0),
        first=(old > SPIKE**2 * new) & (new > 0) & (count == 2),
    )


def _with_fisher_information(norms: Array, rows: Rows) -> Array:
    """The root of a blend of each row's squared norm n² with its Fisher information n · u.

    Here u is the norm that one occurrence of a token gives its row. The row of an absent token has
    a norm of about u times the token's expected count. Had the token occurred as often as the model
    expects, the row's mean square would be n · u, which is far above n².

    In a small batch, most of the norms' total belongs to tokens that occur once or a few times, so
    their geometric mean, weighted by themselves, stands in for u. In a batch that covers much of
    the vocabulary, that mean overstates u, and n² is already close to the Fisher information. So
    the blend follows the share of the vocabulary that is covered, which is the mean norm over u.
    """
    scale = unit_scale(rows.peak(norms))
    scaled = norms * scale
    logs = jnp.log(jnp.where(scaled < jnp.finfo(norms.dtype).tiny, 1, scaled))
    occurrence = jnp.exp(rows.sum(scaled * logs) * reciprocal(rows.sum(scaled)))
    weight = (1 - rows.mean(scaled) * reciprocal(occurrence)) ** 2
    blend = (1 - weight) * norms + weight * occurrence * reciprocal(scale)
    return safe_sqrt(norms) * safe_sqrt(blend)


def _with_floor(row_rms: Array, relative_eps: Number, rows: Rows) -> Array:
    """√(r² + relative_eps² · mean r²) for each row's RMS r, without squaring an r of any size."""
    if isinstance(relative_eps, int | float) and relative_eps == 0:
        return row_rms
    return hypot(row_rms, saturated(relative_eps * rows.rms(row_rms)))
