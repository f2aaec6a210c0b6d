"""`sinkhorn`: momentum, with its rows and columns balanced."""

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hilbert_head._core import options, precision
from hilbert_head._core.leaves import Head, Layout
from hilbert_head._core.numerics import reciprocal, safe_sqrt, summand, unit_scale, unscaled
from hilbert_head._core.rows import Rows
from hilbert_head._core.transform import Number, Rule, Transformation, as_transformation, zero_count
from hilbert_head._pieces.momentum import update_momentum
from hilbert_head._pieces.stepping import step_size
from hilbert_head._state import SinkhornState


def sinkhorn(
    learning_rate: optax.ScalarOrSchedule,
    *,
    beta: ArrayLike = 0.95,
    update_rms: ArrayLike = 0.18,
    threshold: ArrayLike = 1e-3,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mu_dtype: DTypeLike | None = None,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """DeepSeek-V4.1's optimizer for its head and embeddings.

        m      = beta m + (1 - beta) g
        n      = beta m + (1 - beta) g                       (Nesterov momentum)
        u_i    = n_i, or 0 if ‖n_i‖ ≤ threshold · mean ‖n_j‖
        u      = u, with its rows and its columns scaled to norm 1 in turn, 11 times in all
        update = -learning_rate · update_rms · √d · u

    The last scaling is of the rows. So no two rows of an update are further apart than
    2 · `update_rms` · √d · `learning_rate`, rounding included. The rows are not centred, so it can
    train a tied embedding as it is. The defaults are the report's. The report also adds 1e-20 to
    each norm, which is left out here so that the gradient's scale has no effect.

    Args:
        learning_rate: The learning rate or schedule that you would give AdamW.
        beta: The momentum's decay.
        update_rms: The RMS of the entries of a row that moves, in learning rates.
        threshold: A row whose momentum is at most this share of the mean norm does not move.
        weight_decay: Decoupled decay, times the learning rate as in AdamW. The bound excludes it.
        mu_dtype: The momentum's type. By default the parameter's, or float32 for float16.
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax optimizer that takes every leaf for a head, so route the head to it with
        `head_labels`. Its state is a `SinkhornState`.

    References:
        - The DeepSeek-V4.1 report, arXiv 2609.19969, Algorithm 1.

    Examples:
        >>> tx = hh.sinkhorn(1.0, update_rms=0.5, vocab_axis=0)
        >>> grad = jnp.array([[300.0, 1.0], [-3.0, 0.01], [0.001, 0.0]])
        >>> (tx.update(grad, tx.init(grad))[0].round(3) + 0).tolist()
        [[-0.5, -0.5], [0.5, -0.5], [0.0, 0.0]]
    """
    options.schedule("learning_rate", learning_rate)
    options.number("beta", beta, below=1)
    options.positive("update_rms", update_rms)
    options.number("threshold", threshold, below=1)
    rule = _Sinkhorn(beta, update_rms, threshold, options.float_dtype("mu_dtype", mu_dtype))
    layout = Layout(vocab_axis, vocab_size, replicated)
    return as_transformation(rule, layout, learning_rate, weight_decay)


class _Sinkhorn(Rule[SinkhornState]):
    beta: Number
    update_rms: Number
    threshold: Number
    momentum_dtype: np.dtype | None
    holds = ("momentum",)

    def init(self, head: Head) -> SinkhornState:
        return SinkhornState(zero_count(), head.zeros(self.momentum_dtype))

    def update(
        self, grad: Array, state: SinkhornState, rows: Rows, learning_rate: Array
    ) -> tuple[Array, SinkhornState, Array]:
        m = update_momentum(grad, state.momentum, state.count, rows, self.beta)
        scale = unit_scale(m.sizes)
        x = (self.beta * m.average + m.newest) * scale
        norms = rows.norms(x)
        sizes = unscaled(scale, norms) * unit_scale(rows.peak(m.sizes))  # Their sum is in range.
        moves = sizes > self.threshold * rows.mean(sizes)

        # Each scaling replaces the one before it on the same axis, so only the gains need updating,
        # and no balanced copy of the head is stored. A factor common to all columns cancels when
        # the rows are scaled. It is chosen so that no column's gain is below 1, and no row's norm
        # underflows. The bound rests on the last scaling alone, so that one reads x itself.
        row_gain, coarse = moves * reciprocal(norms), precision.for_long_sums(x)
        for rows_of in (coarse, coarse, coarse, coarse, x):
            column_norms = safe_sqrt(rows.sum((coarse * row_gain) ** 2))
            column_gain = column_norms.max() * reciprocal(column_norms)
            row_gain = moves * reciprocal(rows.norms(summand(rows_of, column_gain)))

        radius = precision.clip_radius(jnp.asarray(2, x.dtype), rows)
        update = x * column_gain * (m.fade * row_gain * radius)
        step = step_size(learning_rate * self.update_rms, 1, rows)
        return step * update, state._replace(momentum=m.average), m.finite
