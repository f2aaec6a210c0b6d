"""`rownorm`, and the two pieces that it is made of."""

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hilbert_head import _options
from hilbert_head._centring import mean_row, should_centre
from hilbert_head._head import Layout
from hilbert_head._momentum import update_momentum
from hilbert_head._numerics import reciprocal, unit_scale
from hilbert_head._rows import Rows
from hilbert_head._state import RowNormState
from hilbert_head._transform import Transformation, head_transform, no_state, zero_count


def rownorm(
    learning_rate: optax.ScalarOrSchedule,
    *,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: ArrayLike = 0.0,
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
    schedule = _options.schedule("learning_rate", learning_rate)
    _options.number("beta", beta, below=1)
    _options.number("eps", eps)
    center = _options.optional_flag("center", center)
    momentum_dtype = _options.float_dtype("mu_dtype", mu_dtype)
    return head_transform(
        lambda head: RowNormState(zero_count(), head.zeros(momentum_dtype)),
        _rownorm_update,
        Layout(vocab_axis, vocab_size, replicated, centres=center is True),
        learning_rate=schedule,
        weight_decay=weight_decay,
        beta=beta,
        eps=eps,
        center=center,
    )


def _rownorm_update(
    grad: Array,
    state: RowNormState,
    rows: Rows,
    *,
    learning_rate: Array,
    beta: Array | float,
    eps: Array | float,
    center: bool | None,
) -> tuple[Array, RowNormState]:
    momentum, _, fade = update_momentum(grad, state.momentum, state.count, rows, beta)
    scale, norms = rows.scaled_norms(momentum)
    # Bias correction scales the rows and their norms alike, so it only acts on eps.
    correction = 1 - jnp.asarray(beta, grad.dtype) ** state.count
    update = momentum * scale * (fade * reciprocal(norms + eps * correction * scale))
    # Centring comes last. A soft-cap or a z-loss gives the gradient a mean row, which would swamp
    # the rows of rare tokens if it were subtracted before they are normalised.
    update -= mean_row(update, rows, should_centre(center, grad, rows))
    if center:  # Equal rows would leave nothing but rounding error.
        learning_rate *= ~rows.are_equal(momentum, rows.eps)
    return -learning_rate * update, state._replace(momentum=momentum)


def center_rows(
    *, vocab_axis: int | None = None, vocab_size: int | None = None, replicated: bool = False
) -> Transformation:
    """Subtracts the mean row, which softmax ignores.

        out_i = x_i - (x_1 + ... + x_V) / V

    It leaves no rounding error for a later stage to enlarge: rows that are equal but for rounding
    become zero, and a mean that is zero but for rounding is left in.

    Args:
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
        >>> tx = hh.center_rows(vocab_axis=0)
        >>> x = jnp.array([[1.0, 5.0], [3.0, 5.0]])
        >>> tx.update(x, tx.init(x))[0].tolist()
        [[-1.0, 0.0], [1.0, 0.0]]
    """
    layout = Layout(vocab_axis, vocab_size, replicated, centres=True)
    return head_transform(no_state, _center_update, layout)


def _center_update(x: Array, state: optax.EmptyState, rows: Rows) -> tuple[Array, optax.EmptyState]:
    scale = unit_scale(rows.peak(x))
    x = rows.mask(x) * scale
    mean = rows.mean(x)
    correction = rows.mean(x - mean)
    # A softmax gradient's mean is rounding error. Subtracting it would swamp rare tokens' rows.
    matters = jnp.abs(mean + correction).max() > rows.eps * rows.mean(jnp.abs(x)).max() / 2
    centred = x - matters * mean - matters * correction
    return centred * (reciprocal(scale) * ~rows.are_equal(x, rows.eps)), state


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
    return head_transform(no_state, _unit_update, Layout(vocab_axis, vocab_size, replicated))


def _unit_update(x: Array, state: optax.EmptyState, rows: Rows) -> tuple[Array, optax.EmptyState]:
    x = rows.mask(x)
    scale, norms = rows.scaled_norms(x)
    return x * scale * reciprocal(norms), state
