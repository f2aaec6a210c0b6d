"""`hilbert`, and its pieces that separate the rows and normalise the diameter."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hilbert_head import _margins, _options
from hilbert_head._centring import mean_row, should_centre
from hilbert_head._geometry import bound, pairs, separation
from hilbert_head._head import Head, Layout
from hilbert_head._momentum import update_momentum
from hilbert_head._newton_schulz import newton_schulz
from hilbert_head._numerics import reciprocal, unit_scale
from hilbert_head._row_rms import divide_by_row_rms
from hilbert_head._rows import Rows
from hilbert_head._sharding import Split, by_token, map_by_token, measure_by_token
from hilbert_head._state import HilbertState, SeparateRowsState
from hilbert_head._transform import Transformation, head_transform, no_state, zero_count


def hilbert(
    learning_rate: optax.ScalarOrSchedule,
    *,
    beta: ArrayLike = 0.9,
    max_shift: ArrayLike = 0.1,
    weight_decay: ArrayLike = 0.0,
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
    schedule = _options.schedule("learning_rate", learning_rate)
    _options.number("beta", beta, below=1)
    _options.number("max_shift", max_shift)
    center = _options.optional_flag("center", center)
    momentum_dtype = _options.float_dtype("mu_dtype", mu_dtype)

    def init(head: Head) -> HilbertState:
        return HilbertState(zero_count(), head.zeros(momentum_dtype), head.zeros_per_row())

    return head_transform(
        init,
        _hilbert_update,
        Layout(vocab_axis, vocab_size, replicated, centres=center is True),
        learning_rate=schedule,
        weight_decay=weight_decay,
        beta=beta,
        max_shift=max_shift,
        center=center,
    )


def _hilbert_update(
    grad: Array,
    state: HilbertState,
    rows: Rows,
    *,
    learning_rate: Array,
    beta: Array | float,
    max_shift: Array | float,
    center: bool | None,
) -> tuple[Array, HilbertState]:
    momentum, _, fade = update_momentum(grad, state.momentum, state.count, rows, beta)
    if center:
        # Equal rows say nothing to softmax, and the stages below would enlarge their noise.
        learning_rate *= ~rows.are_equal(momentum, rows.eps)

    takes = Split.HEAD, Split.PER_ROW, Split.PER_ROW
    sharded = by_token(_from_momentum, rows, takes, (Split.HEAD, Split.PER_ROW))
    update, row_rms = sharded(
        momentum,
        state.row_rms,
        fade,
        count=state.count,
        learning_rate=learning_rate,
        max_shift=max_shift,
        center=should_centre(center, grad, rows),
    )
    return update, HilbertState(state.count, momentum, row_rms)


def _from_momentum(
    momentum: Array,
    row_rms: Array,
    fade: Array,
    rows: Rows,
    *,
    count: Array,
    learning_rate: Array,
    max_shift: Array | float,
    center: Array | bool,
) -> tuple[Array, Array]:
    x, axis = newton_schulz(momentum, rows, steps=5), rows.axis
    # Separation needs the tokens on the first axis, and a matmul's result is free to transpose.
    x, rows = rows.tokens_first(x)
    row_rms, fade = jnp.moveaxis(row_rms, axis, 0), jnp.moveaxis(fade, axis, 0)
    divided, row_rms = divide_by_row_rms(x, row_rms, count, rows, beta=0.999, clip=3.0)
    x = divided.multiplied_out(rows)
    # Separation shifts every row, so the rows that should rest are held back after it.
    x = fade * rows.mask(x + separation.shift(x, rows, max_shift, seed=0, count=count))
    update = _with_diameter(-learning_rate, x, rows, center=center)
    return jnp.moveaxis(update, 0, axis), jnp.moveaxis(row_rms, 0, axis)


def _with_diameter(wanted: Array, x: Array, rows: Rows, *, center: Array | bool) -> Array:
    """Scales rows of moderate size to a diameter of at most |`wanted`|, and gives them its sign."""
    mean = mean_row(x, rows, center)
    largest_norm = rows.max(bound.distances(x, mean, rows))
    # Where a shift that all rows share counts, they are held in a ball around the origin.
    around_origin = 2 * largest_norm * (1 + _margins.norm_error(rows.width, x.dtype))
    diameter = jnp.where(center, bound.tightest_ball(x, rows).bound, around_origin)
    # Leave room for two casts: to the gradient's type here, and to bfloat16 by the user.
    roundoff = 1.01 * (float(jnp.finfo(rows.dtype).eps) + float(jnp.finfo(jnp.bfloat16).eps)) / 2
    gain = _margins.unit_diameter_gain(diameter, largest_norm, roundoff)
    return (x - mean) * (gain * _margins.less_underflow(wanted, rows))


def separate_rows(
    max_shift: ArrayLike = 0.3,
    exact: bool = False,
    seed: int = 0,
    *,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Raises closest / farthest row distance: pushes near rows apart and pulls the farthest in.

        raise min ‖y_i - y_j‖ / max ‖y_i - y_j‖,  with ‖y_i - x_i‖ ≤ max_shift · max ‖x_j‖

    Args:
        max_shift: No row moves further than this times the largest row norm. 0 is the identity.
        exact: Ascend on all pairs, in time V², instead of on a sample of them, in time V.
        seed: With the step count, fixes the random directions.
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax transformation that keeps the gradient's sign and takes every leaf for a head. Its
        state is a `SeparateRowsState`.

    References:
        - Somasundaram, *Toward a First-Principles Update Geometry for the Language-Model Head*,
          arXiv 2608.22253v1.

    Examples:
        >>> tx = hh.separate_rows(0.3, vocab_axis=0)
        >>> twins = jnp.array([[1.0, 0.0], [1.0, 0.0], [-1.0, 0.0]])
        >>> apart, _ = tx.update(twins, tx.init(twins))
        >>> bool(hh.closest_pair(apart, vocab_axis=0).distance > 0.5)
        True
    """
    _options.number("max_shift", max_shift)
    _options.flag("exact", exact)
    _options.number("seed", seed, below=2**31, integer=True)
    return head_transform(
        lambda _: SeparateRowsState(zero_count()),
        _separate_update,
        Layout(vocab_axis, vocab_size, replicated),
        max_shift=max_shift,
        exact=exact,
        seed=jnp.asarray(seed),
    )


def _separate_update(
    x: Array, state: SeparateRowsState, rows: Rows, **options: Any
) -> tuple[Array, SeparateRowsState]:
    return map_by_token(_separated, rows.mask(x), rows, count=state.count, **options), state


def _separated(x: Array, rows: Rows, **options: Any) -> Array:
    scale, largest = unit_scale(rows.peak(x)), jnp.finfo(x.dtype).max
    shift = separation.shift(x * scale, rows, roundoff=rows.eps / 2, **options)
    return jnp.clip(x + shift * reciprocal(scale), -largest, largest)


def normalize_diameter(
    exact: bool = False,
    *,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Scales the update so that its row diameter is at most 1, rounding included.

        out = x / D,  where D ≥ max ‖x_i - x_j‖

    Rows that are equal but for rounding become zero.

    Args:
        exact: Divide by the diameter itself, instead of by `diameter_bound` in linear time.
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
        >>> tx = hh.normalize_diameter(vocab_axis=0)
        >>> x = jnp.array([[4.0, 0.0], [-4.0, 0.0]])
        >>> tx.update(x, tx.init(x))[0].round(3).tolist()
        [[0.5, 0.0], [-0.5, 0.0]]
    """
    _options.flag("exact", exact)
    layout = Layout(vocab_axis, vocab_size, replicated, centres=True)
    return head_transform(no_state, _normalize_update, layout, exact=exact)


def _normalize_update(
    x: Array, state: optax.EmptyState, rows: Rows, *, exact: bool
) -> tuple[Array, optax.EmptyState]:
    x = rows.mask(x) * unit_scale(rows.peak(x))
    if exact:  # The search may pass over a pair that is a little farther apart.
        diameter = measure_by_token(pairs.farthest, x, rows).distance * (1 + 1e-5)
    else:
        diameter = bound.tightest_ball(x, rows).bound
    # Leave room for three roundings: of this result, of a learning rate, and of their product.
    gain = _margins.unit_diameter_gain(diameter, rows.max(rows.norms(x)), 2 * rows.eps)
    return x * (gain * ~rows.are_equal(x, rows.eps)), state
