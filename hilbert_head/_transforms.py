"""The Optax pieces. Each keeps the gradient's sign and dtype, and treats every leaf as a head."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from hilbert_head import _options, _state
from hilbert_head._leaf import Head, Kernel, Layout, like
from hilbert_head.geometry import diameter, newton_schulz, rows, separation
from hilbert_head.geometry.share import Share

Transformation: TypeAlias = optax.GradientTransformationExtraArgs

NS_STEPS = 5


def _unit_rows(x: Array, share: Share) -> Array:
    return rows.unit_rows(x)


def _row_rms(x: Array, rms: Array, share: Share, **options: Any) -> tuple[Array, Array]:
    return rows.clip_by_row_rms(x, rms, **options)


def _stateless(layout: Layout, step: Callable[[Head], Array]) -> Transformation:
    def init(params: Any) -> optax.EmptyState:
        layout.heads(params)
        return optax.EmptyState()

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        return like(updates, map(step, layout.heads(updates))), state

    return Transformation(init, update)


def center_rows(
    *, vocab_axis: int | None = None, vocab_size: int | None = None, replicated: bool = False
) -> Transformation:
    """Subtracts the mean row, which softmax ignores.

    Rounding residue is kept from later stages: rows that are equal but for rounding become zero,
    and a mean that is zero but for rounding is left in.

    >>> tx = hh.center_rows(vocab_axis=0)
    >>> x = jnp.array([[1.0, 5.0], [3.0, 5.0]])
    >>> tx.update(x, tx.init(x))[0].tolist()
    [[-1.0, 0.0], [1.0, 0.0]]
    """
    layout = Layout(vocab_axis, vocab_size, replicated)
    return _stateless(layout, lambda head: head.apply(Kernel(rows.center), eps=head.eps))


def scale_by_newton_schulz(
    ns_steps: int = NS_STEPS,
    *,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Muon's Newton–Schulz iteration, without its momentum, in two tall products.

    After division by the Frobenius norm, each step maps every singular value s to
    3.4445 s - 4.775 s³ + 2.0315 s⁵. That lifts s to between 0.68 and 1.21, but by at most 3.4445
    times a step, so five steps leave a real head gradient far from orthogonal.

    >>> tx = hh.scale_by_newton_schulz(vocab_axis=0)
    >>> x = jnp.diag(jnp.array([100.0, 1.0]))
    >>> [round(s, 1) for s in tx.update(x, tx.init(x))[0].diagonal().tolist()]
    [0.7, 0.7]
    """
    _options.number("ns_steps", ns_steps, low=1, integer=True)
    kernel = Kernel(newton_schulz.newton_schulz, whole_rows=True)
    return _stateless(
        Layout(vocab_axis, vocab_size, replicated),
        lambda head: head.apply(kernel, steps=ns_steps),
    )


def normalize_rows(
    *, vocab_axis: int | None = None, vocab_size: int | None = None, replicated: bool = False
) -> Transformation:
    """Scales each row to length 1. A zero row stays zero.

    >>> tx = hh.normalize_rows(vocab_axis=0)
    >>> x = jnp.array([[0.0, 4e-30], [0.0, 0.0]])
    >>> tx.update(x, tx.init(x))[0].round(3).tolist()
    [[0.0, 1.0], [0.0, 0.0]]
    """
    layout = Layout(vocab_axis, vocab_size, replicated)
    return _stateless(layout, lambda head: head.apply(Kernel(_unit_rows)))


def scale_by_row_rms(
    beta: ArrayLike = 0.99,
    clip: ArrayLike = 1.5,
    *,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Divides each row by the running RMS of its length and by `clip`, then clips it to length 1.

    The RMS decays by `beta` and is bias-corrected; the state is one float a token. Per-row second
    moments after Newton–Schulz come from NorMuon (arXiv 2510.05491).

    >>> tx = hh.scale_by_row_rms(clip=2.0, vocab_axis=0)
    >>> x = jnp.array([[8.0, 0.0], [0.0, 0.125]])
    >>> tx.update(x, tx.init(x))[0].round(3).tolist()
    [[0.5, 0.0], [0.0, 0.5]]
    """
    _options.number("beta", beta, below=1)
    _options.positive("clip", clip)
    layout = Layout(vocab_axis, vocab_size, replicated)

    def init(params: Any) -> _state.RowRmsState:
        return _state.RowRmsState(_state.zero_count(), _state.zero_row_rms(layout.heads(params)))

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        heads = layout.heads(updates)
        _state.check(state, _state.RowRmsState, heads)
        count = optax.safe_increment(state.count)
        results = [
            head.apply(Kernel(_row_rms, 2), head.leaf.value, rms, count=count, beta=beta, clip=clip)
            for head, rms in zip(heads, jax.tree.leaves(state.row_rms), strict=False)
        ]
        row_rms = tuple(rms for _, rms in results) or state.row_rms
        return like(updates, (x for x, _ in results)), _state.RowRmsState(count, row_rms)

    return Transformation(init, update)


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

    Args:
        max_shift: No row moves further than this times the longest row's length. 0 is the identity.
        exact: Ascend on all pairs, in time V², instead of on a sample of them, in time V.
        seed: With the step count, fixes the random directions.

    >>> tx = hh.separate_rows(0.3, vocab_axis=0)
    >>> twins = jnp.array([[1.0, 0.0], [1.0, 0.0], [-1.0, 0.0]])
    >>> apart, _ = tx.update(twins, tx.init(twins))
    >>> bool(hh.closest_pair(apart, vocab_axis=0).distance > 0.5)
    True
    """
    _options.number("max_shift", max_shift)
    _options.flag("exact", exact)
    _options.number("seed", seed, below=2**31, integer=True)
    layout = Layout(vocab_axis, vocab_size, replicated)
    kernel = Kernel(separation.separate, whole_rows=True)

    def init(params: Any) -> _state.SeparateRowsState:
        layout.heads(params)
        return _state.SeparateRowsState(_state.zero_count())

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        heads = layout.heads(updates)
        _state.check(state, _state.SeparateRowsState, heads)
        count = optax.safe_increment(state.count)
        options = {"max_shift": max_shift, "exact": exact, "seed": jnp.asarray(seed)}
        moved = (head.apply(kernel, count=count, eps=head.eps, **options) for head in heads)
        return like(updates, moved), _state.SeparateRowsState(count)

    return Transformation(init, update)


def normalize_diameter(
    exact: bool = False,
    *,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Scales the update so that its row diameter is at most 1, rounding included.

    The default divides by `diameter_bound`, in linear time. With `exact` it divides by the diameter
    itself. Rows that are equal but for rounding become zero.

    >>> tx = hh.normalize_diameter(vocab_axis=0)
    >>> x = jnp.array([[4.0, 0.0], [-4.0, 0.0]])
    >>> tx.update(x, tx.init(x))[0].round(3).tolist()
    [[0.5, 0.0], [-0.5, 0.0]]
    """
    _options.flag("exact", exact)
    kernel = Kernel(diameter.normalize, whole_rows=bool(exact))
    return _stateless(
        Layout(vocab_axis, vocab_size, replicated),
        lambda head: head.apply(kernel, dtype=head.leaf.value.dtype, exact=exact),
    )
