"""`limit_diameter`: clipping any optimizer's rows, with error feedback."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from hilbert_head._core import options, precision
from hilbert_head._core.leaves import Head, Layout
from hilbert_head._core.numerics import reciprocal
from hilbert_head._core.rows import Rows
from hilbert_head._core.transform import (
    Number,
    Rule,
    Transformation,
    as_transformation,
    zero_count,
    zero_figure,
)
from hilbert_head._state import LimitDiameterState


def limit_diameter(
    max_diameter: optax.ScalarOrSchedule,
    *,
    carry: bool = True,
    beta: ArrayLike | None = None,
    mu_dtype: DTypeLike | None = None,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Holds any optimizer's update to a row diameter of `max_diameter`, rounding included.

        t_i    = x_i + debt_i
        out_i  = (1 - beta) t_i, clipped to norm max_diameter / 2
        debt_i = t_i - out_i, clipped to max(32, beta / (1 - beta)) times that norm

    `debt` is an error-feedback residual. Without `beta`, a row that fits and has no debt passes
    unchanged. A vector, such as the head's bias, counts as rows of width 1.

    Args:
        max_diameter: A number, or a schedule.
        carry: Whether to keep `debt`. False discards what is clipped, and keeps no V × d state.
        beta: Momentum, kept in the debt as `paced` keeps it. By default there is none.
        mu_dtype: The type of `debt`. By default the parameter's, or float32 for float16.
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax transformation to chain last, after the learning rate. It takes every leaf for a
        head. Its state is a `LimitDiameterState`.

    References:
        - Error feedback: Karimireddy et al., arXiv 1901.09847.

    Examples:
        >>> tx = hh.limit_diameter(2.0, vocab_axis=0)
        >>> burst = jnp.array([[1.5], [0.25]])
        >>> first, state = tx.update(burst, tx.init(burst))
        >>> second, state = tx.update(0 * burst, state)
        >>> first.round(3).tolist(), second.round(3).tolist()
        ([[1.0], [0.25]], [[0.5], [0.0]])
    """
    options.flag("carry", carry)
    beta = 0 if beta is None else beta
    check_beta(beta, carry)
    options.schedule("max_diameter", max_diameter)
    rule = _Limit(carry, beta, options.float_dtype("mu_dtype", mu_dtype))
    return as_transformation(
        rule, Layout(vocab_axis, vocab_size, replicated, vectors=True), max_diameter
    )


def check_beta(beta: ArrayLike, carry: bool, default: float = 0) -> None:
    """Without `carry` there is no momentum, so asking for any but the default is an error."""
    options.number("beta", beta, below=1)
    if carry or isinstance(beta, jax.core.Tracer):
        return
    # `optax.inject_hyperparams` passes the default on as an array, which may be in bfloat16.
    if beta != 0 and not np.isclose(beta, default, rtol=2**-8, atol=0):
        raise ValueError("beta > 0 requires carry=True, because the momentum is kept in the debt.")


def max_debt(beta: Number) -> Number:
    """The largest norm of a row's residual, in clipped updates.

    Without a cap, a token whose updates are always too large would fall further behind for ever.
    With momentum a steady row holds beta / (1 - beta) updates, so the cap must allow that.
    """
    steady = beta / (1 - beta)
    return max(32, steady) if isinstance(beta, int | float) else jnp.maximum(32, steady)


class _Limit(Rule[LimitDiameterState]):
    carry: bool
    beta: Number
    debt_dtype: np.dtype | None

    def init(self, head: Head) -> LimitDiameterState:
        debt = head.zeros(self.debt_dtype) if self.carry else None
        return LimitDiameterState(zero_count(), debt, zero_figure(), zero_figure())

    def update(
        self, x: Array, state: LimitDiameterState, rows: Rows, max_diameter: Array
    ) -> tuple[Array, LimitDiameterState, Array]:
        """Unlike the clip inside `paced`, this takes rows of any size, and its result is final.

        So it clips the values as they will be once they are cast to the gradient's type. The bound
        then holds for them, and the rounding error goes into the residual with the rest.
        """
        result = jnp.finfo(rows.dtype)

        def rounded(x: Array) -> Array:
            exponent_bits = jnp.finfo(x.dtype).nexp
            return x if result.bits > 16 else lax.reduce_precision(x, exponent_bits, result.nmant)

        radius = precision.clip_radius(precision.less_underflow(max_diameter, rows), rows)
        total = rows.mask(x if state.debt is None else x + state.debt)
        due = rounded((1 - self.beta) * total)
        scale, norms = rows.scaled_norms_near(rows.largest_entries(due), due)
        clipped, finite = norms > radius * scale, rows.all_finite(norms)
        # A clipped row is multiplied by `scale` and `gain` in turn, as their product could
        # underflow.
        gain = radius * precision.cast_margin(rows.dtype, norm_share=0.5) * reciprocal(norms)
        update = rounded(jnp.where(clipped, due * scale * gain, due))
        state = state._replace(cut_share=rows.share(clipped))
        if state.debt is None:
            return update, state, finite

        # The norm of each row's residual, in clipped updates.
        most = max_debt(self.beta)
        due_now = jnp.where(radius > 0, norms * reciprocal(radius) * reciprocal(scale), most + 2)
        due_now = jnp.where(norms > 0, due_now, 0)
        behind = due_now / (1 - self.beta) - jnp.minimum(due_now, 1)
        debt = jnp.where(behind > most, due * scale * (most * gain), total - update)
        largest_debt = rows.max(jnp.clip(behind, 0, most))
        return update, state._replace(debt=debt, largest_debt=largest_debt), finite
