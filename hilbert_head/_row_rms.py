"""Dividing each row by the running RMS of its norm."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hilbert_head import _options
from hilbert_head._head import Head, Layout
from hilbert_head._numerics import hypot, reciprocal, safe_sqrt, unit_scale
from hilbert_head._rows import Rows, ScaledRows
from hilbert_head._state import RowRmsState
from hilbert_head._transform import Transformation, head_transform, zero_count


def scale_by_row_rms(
    beta: ArrayLike = 0.99,
    clip: ArrayLike | None = 1.5,
    *,
    relative_eps: ArrayLike = _options.UNSTORED_ZERO,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Divides each row by the running RMS of its norm and by `clip`, then clips it to norm 1.

        v_i = beta v_i + (1 - beta) ‖g_i‖²
        r_i = √((v_i + relative_eps² · mean v) / (1 - betaᵗ))
        out = g_i / max(clip · r_i, ‖g_i‖)

    The state is one float a token.

    Args:
        beta: The decay of the mean square.
        clip: A row of this many times its RMS comes out with norm 1, and no row has a larger one.
            None only divides by the RMS, which leaves a norm of at most 1 / √(1 - beta).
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
    _options.number("beta", beta, below=1)
    _options.number("relative_eps", relative_eps)
    if clip is not None:
        _options.positive("clip", clip)

    def init(head: Head) -> RowRmsState:
        return RowRmsState(zero_count(), head.zeros_per_row())

    layout = Layout(vocab_axis, vocab_size, replicated)
    return head_transform(
        init, _row_rms_update, layout, beta=beta, clip=clip, relative_eps=relative_eps
    )


def _row_rms_update(
    grad: Array, state: RowRmsState, rows: Rows, **options: Any
) -> tuple[Array, RowRmsState]:
    x, row_rms = divide_by_row_rms(grad, state.row_rms, state.count, rows, **options)
    return x.multiplied_out(rows), state._replace(row_rms=row_rms)


def divide_by_row_rms(
    x: Array,
    row_rms: Array,
    count: Array,
    rows: Rows,
    *,
    beta: Array | float,
    clip: Array | float | None = None,
    relative_eps: Array | float = 0,
) -> tuple[ScaledRows, Array]:
    """The rule of `scale_by_row_rms`. It returns the divided rows and their new RMS.

    The state holds the bias-corrected root, since a mean square would overflow at norms of 1e19.
    """
    decay = jnp.asarray(beta, x.dtype)
    weight = jnp.minimum((1 - decay) / (1 - decay**count), 1)  # Of this step, in the average.
    scale, norms = rows.scaled_norms(rows.mask(x))
    newest = jnp.minimum(norms * reciprocal(scale), jnp.finfo(x.dtype).max / 2)
    average = hypot(safe_sqrt(1 - weight) * row_rms, safe_sqrt(weight) * newest)
    # A token that `adapt_state` added has no history, and minus a typical RMS marks that.
    row_rms = jnp.where(row_rms < 0, rows.mask(jnp.maximum(-row_rms, newest)), average)
    floored = _with_floor(row_rms, relative_eps, rows)
    if clip is None:  # The maximum only matters where the RMS has underflowed or saturated.
        divisor = jnp.maximum(floored * scale, safe_sqrt(weight) * norms)
    else:
        divisor = jnp.maximum(clip * (floored * scale), norms)
    return ScaledRows(x, scale, norms, reciprocal(divisor)), row_rms


def _with_floor(row_rms: Array, relative_eps: Array | float, rows: Rows) -> Array:
    """√(r² + relative_eps² · mean r²) for each row's RMS r, without squaring an r of any size."""
    if isinstance(relative_eps, int | float) and relative_eps == 0:
        return row_rms
    scale = unit_scale(rows.peak(row_rms))
    overall = safe_sqrt(rows.mean((row_rms * scale) ** 2)) * reciprocal(scale)
    floor = jnp.minimum(relative_eps * overall, jnp.finfo(row_rms.dtype).max / 2)
    # A traced 0 must change nothing either, even beside a row that is NaN.
    return jnp.where(relative_eps == 0, row_rms, hypot(row_rms, floor))
