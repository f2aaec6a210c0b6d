"""`paced`, the head optimizer that takes AdamW's learning rate and bounds every update."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hilbert_head import _margins, _options
from hilbert_head._geometry.bound import two_largest
from hilbert_head._head import Head, Layout
from hilbert_head._limit import MAX_DEBT
from hilbert_head._numerics import clip_factor, reciprocal
from hilbert_head._row_rms import divide_by_row_rms
from hilbert_head._rows import Rows
from hilbert_head._state import AnyPacedState, MonitoredPacedState, PacedState
from hilbert_head._transform import Transformation, head_transform, zero_count, zero_figure
from hilbert_head._whitening import whiten


def paced(
    learning_rate: optax.ScalarOrSchedule,
    *,
    clip: ArrayLike | None = None,
    carry: bool = True,
    beta: ArrayLike = 0.0,
    relative_eps: ArrayLike = _options.UNSTORED_ZERO,
    weight_decay: ArrayLike = 0.0,
    center: bool = True,
    monitor: bool = False,
    mu_dtype: DTypeLike | None = None,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """The head optimizer to try first. It takes AdamW's learning rate, and bounds every update.

    With g_i the gradient's row for token i, and d the hidden size, each step computes

        v_i    = the running mean of ‖g_i‖²     (decay 0.999, bias-corrected)
        x_i    = g_i / √(v_i + relative_eps² · mean v)
        R      = 0.8 R + 0.2 XᵀX / tr(XᵀX)      (on steps 1 to 8, then every 8th)
        P      = (R + 0.1 tr(R) / d · I)^(-1/2), scaled so that tr(P R P) = tr(R)
        t_i    = x_i P + debt_i
        u_i    = (1 - beta) t_i, clipped to norm `clip`
        debt_i = t_i - u_i, clipped to norm max(32, beta / (1 - beta)) · `clip`
        update = -learning_rate · √d · (u - mean row of u)

    `debt` is an error-feedback residual: what the clip removes from one update is applied in the
    next ones. No two rows of an update are further apart than 2 · `clip` · √d · `learning_rate`,
    rounding included, so no log-odds changes by more than that times the hidden state's norm.

    Args:
        learning_rate: The learning rate or schedule that you would give AdamW.
        clip: The largest norm of a row of u. By default 1, or 8 without `carry`.
        carry: Whether to keep `debt`. False discards what is clipped, and keeps no V × d state.
        beta: Momentum. A row applies only 1 - `beta` of its total in each step. It needs `carry`.
        relative_eps: Adam's ε, in units of the RMS over all rows. With 0, a token that never occurs
            is pushed down by full-sized updates, and a fine-tuned model forgets it. To fine-tune,
            pass 3, with `carry=False` and three times the body's learning rate.
        weight_decay: Decoupled decay, times the learning rate as in AdamW. The bound excludes it.
        center: False keeps the mean row, as a tied embedding needs.
        monitor: Whether to record a bound on each update's diameter, before decay, for
            `read_geometry`. It comes from row norms that are computed anyway.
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
        >>> bool(0.06 < hh.diameter(updates["kernel"], vocab_axis=1) <= 2 * 4 * 0.01)
        True
    """
    schedule = _options.schedule("learning_rate", learning_rate)
    _options.flag("carry", carry)
    _options.flag("center", center)
    _options.flag("monitor", monitor)
    _options.number("beta", beta, below=1)
    _options.number("relative_eps", relative_eps)
    if not carry and not isinstance(beta, jax.core.Tracer) and beta != 0:
        raise ValueError("beta > 0 requires carry=True, because the momentum is kept in the debt.")
    clip = clip_or_default(clip, carry)
    _options.positive("clip", clip)
    debt_dtype = _options.float_dtype("mu_dtype", mu_dtype)

    def init(head: Head) -> AnyPacedState:
        state = PacedState(
            count=zero_count(),
            row_rms=head.zeros_per_row(),
            gram=head.zeros_square(),
            preconditioner=head.zeros_square(),
            debt=head.zeros(debt_dtype) if carry else None,
            cut_share=zero_figure(),
            largest_debt=zero_figure(),
        )
        return MonitoredPacedState(*state, diameter_bound=zero_figure()) if monitor else state

    return head_transform(
        init,
        _paced_update,
        Layout(vocab_axis, vocab_size, replicated),
        learning_rate=schedule,
        weight_decay=weight_decay,
        clip=clip,
        beta=beta if carry else 0,
        relative_eps=relative_eps,
        center=center,
    )


def clip_or_default(clip: ArrayLike | None, carry: bool) -> ArrayLike:
    return (1.0 if carry else 8.0) if clip is None else clip


def _paced_update(
    grad: Array,
    state: AnyPacedState,
    rows: Rows,
    *,
    learning_rate: Array,
    clip: Array | float,
    beta: Array | float,
    relative_eps: Array | float,
    center: bool,
) -> tuple[Array, AnyPacedState]:
    x, row_rms = divide_by_row_rms(
        grad, state.row_rms, state.count, rows, beta=0.999, relative_eps=relative_eps
    )
    whitened, gram, preconditioner = whiten(
        x, state.gram, state.preconditioner, state.count, rows, decay=0.8, damping=0.1, every=8
    )

    # Error feedback: add what was clipped earlier. Each row then applies a share of its total.
    total = whitened if state.debt is None else whitened + state.debt
    norms, diameter = rows.norms(total), jnp.asarray(2 * clip, total.dtype)
    radius = _margins.clip_radius(diameter, rows)
    applied = (1 - beta) * clip_factor((1 - beta) * norms, radius)
    update = applied * total
    clipped = (1 - beta) * norms > radius
    state = state._replace(
        row_rms=row_rms, gram=gram, preconditioner=preconditioner, cut_share=rows.share(clipped)
    )

    if state.debt is not None:
        # With momentum a steady row holds beta / (1 - beta) updates, so the cap must allow that.
        max_debt = jnp.maximum(MAX_DEBT, beta / (1 - beta)) * radius
        kept = (1 - applied) * clip_factor((1 - applied) * norms, max_debt)
        largest_debt = rows.max(kept * norms) * reciprocal(radius)
        state = state._replace(debt=kept * total, largest_debt=largest_debt)

    if center:  # This leaves the diameter unchanged.
        update -= rows.mean(update)
    # AdamW's entries have size 1, so its rows have norm √d. That makes the learning rate AdamW's.
    scale = _margins.safe_scale(-learning_rate * rows.width**0.5, diameter, rows)
    if isinstance(state, MonitoredPacedState):
        # No two rows are further apart than the two longest were from the origin, before centring.
        # As a share of the guarantee, this inherits the guarantee's room for rounding.
        share = two_largest((applied * norms).ravel(), rows) * reciprocal(2 * radius)
        guarantee = jnp.abs(learning_rate) * rows.width**0.5 * diameter
        state = state._replace(diameter_bound=jnp.minimum(share, 1) * guarantee)
    return scale * update, state
