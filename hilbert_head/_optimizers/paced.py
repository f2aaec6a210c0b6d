"""`paced`, the head optimizer that takes AdamW's learning rate and bounds every update."""

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from hilbert_head._core import options, precision
from hilbert_head._core.leaves import Head, Layout
from hilbert_head._core.numerics import clip_factor, reciprocal, summand, unscaled
from hilbert_head._core.rows import Rows
from hilbert_head._core.transform import (
    Number,
    Rule,
    Transformation,
    as_transformation,
    zero_count,
    zero_figure,
)
from hilbert_head._pieces import stepping
from hilbert_head._pieces.centring import mean_row, should_centre
from hilbert_head._pieces.limit import check_beta, max_debt
from hilbert_head._pieces.row_rms import RowRms
from hilbert_head._pieces.whitening import RunningGram
from hilbert_head._state import AnyPacedState, MonitoredPacedState, PacedState

DEFAULT_BETA = 0.4
# The gain, the damping and the limit on whitening were chosen together, so that at AdamW's learning
# rate a head learns about as much as AdamW's does, and forgets less (docs/results.md).
_GAIN = 0.87
_WHITENING = RunningGram(decay=0.8, damping=0.2, every=8, max_gain=3.5)


def paced(
    learning_rate: optax.ScalarOrSchedule,
    *,
    clip: ArrayLike | None = None,
    carry: bool = True,
    beta: ArrayLike = DEFAULT_BETA,
    relative_eps: ArrayLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    center: bool | None = None,
    monitor: bool = False,
    mu_dtype: DTypeLike | None = None,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """A head optimizer with small updates and a tight bound. It takes AdamW's learning rate.

    With g_i the gradient's row for token i, and d the hidden size, each step computes

        n_i    = ‖g_i‖
        k      = exp(Σ n_i log n_i / Σ n_i)     (about the norm that one occurrence gives a row)
        a      = (1 - mean n / k)²              (near 1 if most tokens are absent from the batch;
                                                 it fades to 0 under a teacher's soft labels)
        v_i    = the running mean of (1 - a) n_i² + a n_i k     (decay 0.999, bias-corrected)
        x_i    = 0.87 g_i / √(v_i + relative_eps² · mean v), and no longer than it could be at a = 0
        R      = 0.8 R + 0.2 XᵀX / tr(XᵀX)      (on steps 1 to 8, then every 8th)
        P      = (R + 0.2 tr(R) / d · I)^(-1/2), scaled so that tr(P R P) = tr(R), or less if
                 that could lengthen some direction more than 3.5 times
        t_i    = x_i P + debt_i
        u_i    = (1 - beta) t_i, clipped to norm `clip`
        debt_i = t_i - u_i, clipped to norm max(32, beta / (1 - beta)) · `clip`
        update = -learning_rate · √d · (u, less its mean row if the loss ignores that)

    n_i k is the row's Fisher information. It keeps the tiny gradient of a token that never occurs
    from becoming a full-sized update, which would make a fine-tuned model forget that token.
    `debt` is an error-feedback residual: what the clip removes from one update is applied in the
    next ones. No two rows of an update are further apart than 2 · `clip` · √d · `learning_rate`,
    rounding included, so no log-odds changes by more than that times the hidden state's norm.

    No single gradient raises the mean of v by much, so a spike does not stall later updates, as
    `scale_by_row_rms` explains. A NaN or an infinity makes one update NaN, and leaves the state as
    it was. A head that is stored in 16 bits is rounded stochastically, which needs `params`.

    Args:
        learning_rate: The learning rate or schedule that you would give AdamW.
        clip: The largest norm of a row of u. By default 1, or 8 without `carry`.
        carry: Whether to keep `debt`. False discards what is clipped, and keeps no V × d state.
        beta: Momentum. A row applies only 1 - `beta` of its total in each step. Without `carry`
            there is no momentum.
        relative_eps: A further floor, like Adam's ε, in units of the RMS over all rows.
        weight_decay: Decoupled decay, times the learning rate as in AdamW. The bound excludes it.
        center: Whether to subtract the mean row. By default, where the loss ignores it.
        monitor: Whether to record a bound on each update's diameter, for `read_geometry`. It
            counts the weight decay and a 16-bit head's rounding too.
        mu_dtype: The type of `debt`. By default the parameter's, or float32 for float16.
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax optimizer that takes every leaf for a head, so route the head to it with
        `head_labels`. Its state is a `PacedState`. With `monitor` it is a `MonitoredPacedState`.

    References:
        - Somasundaram et al., *Toward a First-Principles Update Geometry for the Language-Model
          Head*, arXiv 2608.22253v2.
        - Error feedback: Karimireddy et al., arXiv 1901.09847.
        - Shampoo: Gupta, Koren and Singer, arXiv 1802.09568.
        - A second moment for each row: NorMuon, arXiv 2510.05491.

    Examples:
        >>> tx = hh.paced(0.01)
        >>> grads = {"kernel": jax.random.normal(jax.random.key(0), (16, 100))}
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> bool(0.03 < hh.diameter(updates["kernel"], vocab_axis=1) <= 2 * 4 * 0.01)
        True
    """
    options.schedule("learning_rate", learning_rate)
    options.flag("carry", carry)
    center = options.optional_flag("center", center)
    options.flag("monitor", monitor)
    check_beta(beta, carry, default=DEFAULT_BETA)
    relative_eps = options.optional_number("relative_eps", relative_eps)
    clip = clip_or_default(clip, carry)
    options.positive("clip", clip)
    beta, debt_dtype = beta if carry else 0, options.float_dtype("mu_dtype", mu_dtype)
    rule = _Paced(clip, carry, beta, max_debt(beta), relative_eps, center, monitor, debt_dtype)
    layout = Layout(vocab_axis, vocab_size, replicated, centres=center is True)
    return as_transformation(rule, layout, learning_rate, weight_decay)


def clip_or_default(clip: ArrayLike | None, carry: bool) -> ArrayLike:
    return (1.0 if carry else 8.0) if clip is None else clip


class _Paced(Rule[AnyPacedState]):
    clip: Number
    carry: bool
    beta: Number
    max_debt: Number
    relative_eps: Number
    center: bool | None
    monitor: bool
    debt_dtype: np.dtype | None

    holds = RunningGram.holds
    after_shift = staticmethod(stepping.after_shift)

    def init(self, head: Head) -> AnyPacedState:
        state = PacedState(
            count=zero_count(),
            row_rms=head.zeros_per_row(),
            gram=head.zeros_square(),
            preconditioner=head.zeros_square(),
            debt=head.zeros(self.debt_dtype) if self.carry else None,
            cut_share=zero_figure(),
            largest_debt=zero_figure(),
        )
        return MonitoredPacedState(*state, zero_figure()) if self.monitor else state

    def update(
        self, grad: Array, state: AnyPacedState, rows: Rows, learning_rate: Array
    ) -> tuple[Array, AnyPacedState, Array]:
        row_rms = RowRms(0.999, fisher=True, relative_eps=self.relative_eps)
        x, by_rms = row_rms.divide(grad, state.row_rms, state.count, rows)
        x = x._replace(gain=_GAIN * x.gain)
        whitened, gram, preconditioner = _WHITENING.whiten(
            x, state.gram, state.preconditioner, state.count, rows
        )

        # Error feedback: add what was clipped earlier. Each row then applies a share of its total.
        total = whitened if state.debt is None else whitened + state.debt
        norms = rows.norms(total)
        radius = precision.clip_radius(jnp.asarray(2 * self.clip, total.dtype), rows)
        applied = (1 - self.beta) * clip_factor((1 - self.beta) * norms, radius)
        update = applied * total
        centre = should_centre(self.center, grad, unscaled(x.scale, x.norms), rows)
        # A 16-bit copy is only quicker to read than the total's terms if the debt is in float32.
        is_wide = self.carry and rows.eps <= np.finfo("float32").eps
        coarse = precision.for_long_sums(total) if is_wide else total
        mean = mean_row(summand(coarse, applied), rows, centre)
        clipped = (1 - self.beta) * norms > radius
        state = state._replace(
            row_rms=by_rms.row_rms,
            gram=gram,
            preconditioner=preconditioner,
            cut_share=rows.share(clipped),
        )

        if state.debt is not None:
            kept = (1 - applied) * clip_factor((1 - applied) * norms, self.max_debt * radius)
            largest_debt = rows.max(kept * norms) * reciprocal(radius)
            # This makes the new debt wait for the mean row. Written any earlier, it would overwrite
            # the old debt while the update still needs it, and XLA would copy that first.
            kept, mean = lax.optimization_barrier((kept, mean))
            state = state._replace(debt=kept * total, largest_debt=largest_debt)

        if isinstance(state, MonitoredPacedState):
            shares = applied * norms * reciprocal(radius)
            found = stepping.diameter_bound(shares, learning_rate, self.clip, rows)
            state = state._replace(diameter_bound=found)
        update = stepping.step_size(learning_rate, self.clip, rows) * (update - mean)
        return update, state, by_rms.finite
