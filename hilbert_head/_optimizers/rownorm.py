"""`rownorm`: momentum, with every row scaled to the same norm."""

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hilbert_head._core import options
from hilbert_head._core.leaves import Head, Layout
from hilbert_head._core.numerics import reciprocal, summand
from hilbert_head._core.rows import Rows
from hilbert_head._core.transform import Number, Rule, Transformation, as_transformation, zero_count
from hilbert_head._pieces.centring import mean_row, should_centre
from hilbert_head._pieces.momentum import update_momentum
from hilbert_head._state import RowNormState


def rownorm(
    learning_rate: optax.ScalarOrSchedule,
    *,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    center: bool | None = None,
    mu_dtype: DTypeLike | None = None,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Projected RowNorm, which gives every row of the update the same norm before it centres them.

        m      = beta m + (1 - beta) g
        u_i    = m_i / (‖m_i‖ + eps · (1 - betaᵗ))
        update = -learning_rate · (u - mean row of u)

    With `beta` and `eps` at 0, it keeps at least 1/√2 of the best first-order decrease of the loss
    that any update of its diameter has.

    Args:
        learning_rate: A row's norm, so half the largest diameter, or a schedule of it.
        beta: The momentum's decay.
        eps: Added to each row's norm.
        weight_decay: Decoupled decay, times the learning rate as in AdamW. The bound excludes it.
        center: Whether to subtract the mean row. By default, where the loss ignores it.
        mu_dtype: The momentum's type. By default the parameter's, or float32 for float16.
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax optimizer that takes every leaf for a head, so route the head to it with
        `head_labels`. Its state is a `RowNormState`.

    References:
        - Somasundaram et al., *Toward a First-Principles Update Geometry for the Language-Model
          Head*, arXiv 2608.22253v2.
        - Lau and Su, arXiv 2605.18106.

    Examples:
        >>> tx = hh.rownorm(0.5, vocab_axis=0)
        >>> grad = jnp.array([[3.0, 0.0], [-3.0, 0.0]])
        >>> (tx.update(grad, tx.init(grad))[0].round(3) + 0).tolist()
        [[-0.5, 0.0], [0.5, 0.0]]
    """
    options.schedule("learning_rate", learning_rate)
    options.number("beta", beta, below=1)
    options.number("eps", eps)
    center = options.optional_flag("center", center)
    rule = _RowNorm(beta, eps, center, options.float_dtype("mu_dtype", mu_dtype))
    layout = Layout(vocab_axis, vocab_size, replicated, centres=center is True)
    return as_transformation(rule, layout, learning_rate, weight_decay)


class _RowNorm(Rule[RowNormState]):
    beta: Number
    eps: Number
    center: bool | None
    momentum_dtype: np.dtype | None
    holds = ("momentum",)

    def init(self, head: Head) -> RowNormState:
        return RowNormState(zero_count(), head.zeros(self.momentum_dtype))

    def update(
        self, grad: Array, state: RowNormState, rows: Rows, learning_rate: Array
    ) -> tuple[Array, RowNormState, Array]:
        m = update_momentum(grad, state.momentum, state.count, rows, self.beta)
        scale, norms = rows.scaled_norms_near(m.sizes, m.average)
        # Bias correction scales the rows and their norms alike, so it only acts on eps.
        correction = 1 - jnp.asarray(self.beta, grad.dtype) ** state.count
        gain = m.fade * reciprocal(norms + self.eps * correction * scale)
        # Centring comes last. A soft-cap or a z-loss gives the gradient a mean row, which would
        # swamp the rows of rare tokens if it were subtracted before they are normalised.
        centre = should_centre(self.center, grad, m.grad_norms, rows)
        mean = mean_row(summand(m.average, scale, gain), rows, centre)
        update = m.average * scale * gain - mean
        if self.center:  # Equal rows would leave nothing but rounding error.
            learning_rate *= ~rows.are_equal(m.average, rows.eps)
        return -learning_rate * update, state._replace(momentum=m.average), m.finite
