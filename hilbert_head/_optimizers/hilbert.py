"""`hilbert`: Newton–Schulz on the momentum, with its rows separated and its diameter fixed."""

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hilbert_head._core import options, precision
from hilbert_head._core.leaves import Head, Layout
from hilbert_head._core.numerics import unit_scale
from hilbert_head._core.rows import Rows
from hilbert_head._core.sharding import Split, by_token
from hilbert_head._core.transform import Number, Rule, Transformation, as_transformation, zero_count
from hilbert_head._geometry import bound, separation
from hilbert_head._pieces.centring import mean_row, should_centre
from hilbert_head._pieces.momentum import update_momentum
from hilbert_head._pieces.newton_schulz import newton_schulz
from hilbert_head._pieces.row_rms import RowRms
from hilbert_head._state import HilbertState


def hilbert(
    learning_rate: optax.ScalarOrSchedule,
    *,
    beta: ArrayLike = 0.9,
    max_shift: ArrayLike = 0.1,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    center: bool | None = None,
    mu_dtype: DTypeLike | None = None,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """A head optimizer whose every update has a row diameter of at most `learning_rate`.

    So an update changes no log-odds by more than `learning_rate` times the hidden state's norm.

        m      = beta m + (1 - beta) g
        x      = five Newton–Schulz steps on m              (`scale_by_newton_schulz`)
        x_i    = x_i / max(3 · running RMS of ‖x_i‖, ‖x_i‖)  (`scale_by_row_rms(0.999, 3)`)
        x      = x with its closest rows pushed apart       (`separate_rows(max_shift)`)
        update = -learning_rate · (x - mean row of x) / diameter_bound(x)

    Args:
        learning_rate: An update's diameter, or a schedule of it. Try 1.5 · √d times AdamW's.
        beta: The momentum's decay.
        max_shift: The strength of `separate_rows`. 0 turns it off.
        weight_decay: Decoupled decay, times the learning rate as in AdamW. The bound excludes it.
        center: Whether to subtract the mean row. By default, where the loss ignores it. If it
            stays, each row has a norm of at most half the learning rate.
        mu_dtype: The momentum's type. By default the parameter's, or float32 for float16.
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax optimizer that takes every leaf for a head, so route the head to it with
        `head_labels`. Its state is a `HilbertState`.

    References:
        - Somasundaram, *Toward a First-Principles Update Geometry for the Language-Model Head*,
          arXiv 2608.22253v1.
        - Jordan et al., *Muon: An optimizer for hidden layers in neural networks*, 2024.
        - A second moment for each row: NorMuon, arXiv 2510.05491.

    Examples:
        >>> tx = hh.hilbert(0.3)
        >>> grads = {"kernel": jax.random.normal(jax.random.key(0), (64, 100))}
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> bool(0.2 < hh.diameter(updates["kernel"], vocab_axis=1) <= 0.3)
        True
    """
    options.schedule("learning_rate", learning_rate)
    options.number("beta", beta, below=1)
    options.number("max_shift", max_shift, below=separation.LARGEST_SHIFT)
    center = options.optional_flag("center", center)
    rule = _Hilbert(beta, max_shift, center, options.float_dtype("mu_dtype", mu_dtype))
    layout = Layout(vocab_axis, vocab_size, replicated, centres=center is True)
    return as_transformation(rule, layout, learning_rate, weight_decay)


class _Hilbert(Rule[HilbertState]):
    beta: Number
    max_shift: Number
    center: bool | None
    momentum_dtype: np.dtype | None
    holds = ("momentum",)

    def init(self, head: Head) -> HilbertState:
        return HilbertState(zero_count(), head.zeros(self.momentum_dtype), head.zeros_per_row())

    def update(
        self, grad: Array, state: HilbertState, rows: Rows, learning_rate: Array
    ) -> tuple[Array, HilbertState, Array]:
        m = update_momentum(grad, state.momentum, state.count, rows, self.beta)
        if self.center:
            # Equal rows say nothing to softmax, and the stages below would enlarge their noise.
            learning_rate *= ~rows.are_equal(m.average, rows.eps)

        takes = Split.HEAD, Split.PER_ROW, Split.PER_ROW, Split.PER_ROW
        sharded = by_token(_from_momentum, rows, takes, (Split.HEAD, Split.PER_ROW))
        update, row_rms = sharded(
            m.average,
            m.sizes,
            state.row_rms,
            m.fade,
            count=state.count,
            learning_rate=learning_rate,
            max_shift=self.max_shift,
            center=should_centre(self.center, grad, m.grad_norms, rows),
        )
        return update, HilbertState(state.count, m.average, row_rms), m.finite


def _from_momentum(
    momentum: Array,
    sizes: Array,
    row_rms: Array,
    fade: Array,
    rows: Rows,
    *,
    count: Array,
    learning_rate: Array,
    max_shift: Array | float,
    center: Array | bool,
) -> tuple[Array, Array]:
    peak = rows.peak(sizes)
    x, axis = newton_schulz(momentum, rows, steps=5, peak=peak), rows.axis
    # Separation needs the tokens on the first axis, and a matmul's result is free to transpose.
    x, rows = rows.tokens_first(x)
    row_rms, fade, sizes = (jnp.moveaxis(y, axis, 0) for y in (row_rms, fade, sizes))
    # Newton–Schulz roughly keeps the rows' relative sizes, and brings the largest near 1.
    scale, norms = rows.scaled_norms_near(sizes * unit_scale(peak), x)
    by_rms = RowRms(0.999, clip=3.0).division(scale, norms, None, row_rms, count, rows)
    x = x * scale * by_rms.gain
    # Separation shifts every row, so the rows that should rest are held back after it.
    x = fade * rows.mask(x + separation.shift(x, rows, max_shift, seed=0, count=count))
    update = _with_diameter(-learning_rate, x, rows, center=center)
    return jnp.moveaxis(update, 0, axis), jnp.moveaxis(by_rms.row_rms, 0, axis)


def _with_diameter(wanted: Array, x: Array, rows: Rows, *, center: Array | bool) -> Array:
    """Scales rows of moderate size to a diameter of at most |`wanted`|, and gives them its sign."""
    mean = mean_row(x, rows, center)
    # The search for a ball measures from both of these centres too, so they cost no further pass.
    from_mean, from_origin = (bound.distances(x, c, rows) for c in (rows.mean(x), jnp.zeros(())))
    largest_norm = rows.max(jnp.where(center, from_mean, from_origin))
    # Where a shift that all rows share counts, they are held in a ball around the origin.
    around_origin = 2 * largest_norm * (1 + precision.norm_error(rows.width, x.dtype))
    diameter = jnp.where(center, bound.tightest_ball(x, rows).bound, around_origin)
    # Leave room for two casts: to the gradient's type here, and to bfloat16 by the user.
    roundoff = 1.01 * (float(jnp.finfo(rows.dtype).eps) + float(jnp.finfo(jnp.bfloat16).eps)) / 2
    gain = precision.unit_diameter_gain(diameter, largest_norm, roundoff)
    return (x - mean) * (gain * precision.less_underflow(wanted, rows))
