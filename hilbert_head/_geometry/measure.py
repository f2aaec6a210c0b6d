"""Measurements of one matrix. All work under `jit` and `vmap`, on any sharding. None holds V²."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from hilbert_head._core import sharding
from hilbert_head._core.leaves import Head, Layout, Leaf
from hilbert_head._core.numerics import compute_dtype
from hilbert_head._core.rows import Rows
from hilbert_head._core.sharding import map_by_token, measure_by_token
from hilbert_head._geometry import bound, hilbert, pairs, separation
from hilbert_head._geometry.pairs import Pair


def _head(x: ArrayLike, vocab_axis: int, vocab_size: int | None, replicated: bool) -> Head:
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.integer):
        x = x.astype(float)
    return Layout(vocab_axis, vocab_size, replicated).head(Leaf("", x))


def measure(
    function: Callable[..., Any], head: Head, like_head: bool = False, **arrays: Array
) -> Any:
    """`function(x, rows, **arrays)`, on the masked head in float32 or wider.

    Its result must be the same on every device, or with `like_head` have the head's shape.
    """
    return _measure(function, head.axis, like_head, head.value, head.vocab_size, arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def _measure(function: Callable[..., Any], axis: int, like_head: bool, *inputs: Any) -> Any:
    def run(spec: P | None, x: Array, vocab_size: Array | None, arrays: dict[str, Array]) -> Any:
        rows = Rows.of(x, axis, vocab_size, spec, [x])
        return function(rows.mask(x.astype(compute_dtype(x))), rows, **arrays)

    return sharding.on_auto_axes(run, inputs[0], lambda _, x: x if like_head else P(), *inputs)


def farthest_pair(
    x: ArrayLike, *, vocab_axis: int, vocab_size: int | None = None, replicated: bool = False
) -> Pair:
    """The two rows that lie farthest apart, as `(distance, i, j)` with `i < j`.

        i, j = argmax ‖x_i - x_j‖

    The distance is within 0.01% of the truth, 0 for a single row, and NaN unless `x` is finite.

    Args:
        x: A matrix.
        vocab_axis: The axis that holds the tokens.
        vocab_size: Rows from here on are padding. They count in no statistic.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        A `Pair` of the distance and the two rows' indices.

    Examples:
        >>> distance, i, j = hh.farthest_pair(jnp.array([[0.0], [1.0], [5.0]]), vocab_axis=0)
        >>> float(distance), int(i), int(j)
        (5.0, 0, 2)
    """
    head = _head(x, vocab_axis, vocab_size, replicated)
    return measure(_farthest, head)


def closest_pair(
    x: ArrayLike, *, vocab_axis: int, vocab_size: int | None = None, replicated: bool = False
) -> Pair:
    """The two rows that lie closest together, as `(distance, i, j)` with `i < j`.

        i, j = argmin ‖x_i - x_j‖

    The distance is within 0.1% of the truth, infinite for one row, and NaN unless `x` is finite.

    Args:
        x: A matrix.
        vocab_axis: The axis that holds the tokens.
        vocab_size: Rows from here on are padding. They count in no statistic.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        A `Pair` of the distance and the two rows' indices.

    Examples:
        >>> distance, i, j = hh.closest_pair(jnp.array([[0.0], [1.0], [5.0]]), vocab_axis=0)
        >>> float(distance), int(i), int(j)
        (1.0, 0, 1)
    """
    head = _head(x, vocab_axis, vocab_size, replicated)
    return measure(_closest, head)


def diameter(
    x: ArrayLike, *, vocab_axis: int, vocab_size: int | None = None, replicated: bool = False
) -> Array:
    """The largest distance between two rows: the most that `x` can change a log-odds at ‖h‖ = 1.

        D(x) = max ‖x_i - x_j‖

    Args:
        x: A matrix.
        vocab_axis: The axis that holds the tokens.
        vocab_size: Rows from here on are padding. They count in no statistic.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        A scalar, with a relative error under 1e-4. It is NaN unless `x` is finite.

    References:
        - Somasundaram et al., *Toward a First-Principles Update Geometry for the Language-Model
          Head*, arXiv 2608.22253v2.

    Examples:
        >>> float(hh.diameter(jnp.array([[0.0, 0.0], [3.0, 4.0]]), vocab_axis=0))
        5.0
    """
    return farthest_pair(x, vocab_axis=vocab_axis, vocab_size=vocab_size, replicated=replicated)[0]


def diameter_bound(
    x: ArrayLike, *, vocab_axis: int, vocab_size: int | None = None, replicated: bool = False
) -> Array:
    """A bound in linear time that is at least the diameter, and at most twice it.

        bound = the sum of the two largest ‖x_i - c‖, for the best of four centres c

    Args:
        x: A matrix.
        vocab_axis: The axis that holds the tokens.
        vocab_size: Rows from here on are padding. They count in no statistic.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        A scalar. It is NaN unless `x` is finite.

    Examples:
        >>> round(float(hh.diameter_bound(jnp.array([[0.0, 0.0], [3.0, 4.0]]), vocab_axis=0)), 3)
        5.0
    """
    head = _head(x, vocab_axis, vocab_size, replicated)
    return measure(bound.diameter_bound, head)


def hilbert_distance(logits_a: ArrayLike, logits_b: ArrayLike) -> Array:
    """The largest change of any log-odds between two softmaxes over the last axis.

        distance = max(a - b) - min(a - b)

    Tokens that both sides mask with -inf are left out.

    Args:
        logits_a: Logits of shape (..., V).
        logits_b: Others, which broadcast against them.

    Returns:
        The distances in nats, with the logits' shape less its last axis.

    References:
        - Somasundaram et al., *Toward a First-Principles Update Geometry for the Language-Model
          Head*, arXiv 2608.22253v2.

    Examples:
        >>> float(hh.hilbert_distance(jnp.array([0.0, 1.0, 2.0]), jnp.array([7.0, 8.0, 9.5])))
        0.5
    """
    a, b = jnp.asarray(logits_a), jnp.asarray(logits_b)
    if a.ndim == 0 or a.shape[-1:] != b.shape[-1:]:
        raise ValueError(
            f"The logits have shapes {a.shape} and {b.shape}. Put the same vocabulary on the last "
            "axis of both."
        )
    return hilbert.distance(a.astype(compute_dtype(a)), b.astype(compute_dtype(b)))


def hidden_norm_bound(gain: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """A bound on the norm of any hidden state that the final RMSNorm or LayerNorm puts out.

        H = √d · max |gain| + ‖bias‖

    An update of the head with diameter D changes no log-odds by more than H · D nats. So a budget
    in nats, divided by H, is a `max_diameter` for `limit_diameter`. If the model scales its logits,
    multiply H by that factor.

    Args:
        gain: The d factors that the norm multiplies by. In some models, such as Gemma 3 and
            Qwen3.5, they are `1 + weight`. An RMSNorm gives them when it is called on ones.
        bias: The d numbers that it then adds, if any.

    Returns:
        The scalar H.

    Examples:
        >>> float(hh.hidden_norm_bound(jnp.array([1.0, 1.0, -3.0, 1.0])))
        6.0
    """
    gain = jnp.asarray(gain)
    bias = jnp.zeros_like(gain) if bias is None else jnp.asarray(bias)
    if gain.ndim != 1 or gain.size == 0 or bias.shape != gain.shape:
        raise ValueError(
            f"gain and bias must each hold d numbers, but have shapes {gain.shape} and "
            f"{bias.shape}. Pass those of the final norm, or jnp.ones(d) if it has no gain."
        )
    if not isinstance(gain, jax.core.Tracer) and not gain.any():
        raise ValueError("gain is all zeros. If the norm multiplies by 1 + scale, pass 1 + scale.")
    dtype = compute_dtype(gain, bias)
    return len(gain) ** 0.5 * jnp.abs(gain.astype(dtype)).max() + jnp.linalg.norm(
        bias.astype(dtype)
    )


def hilbert_rms(
    update: ArrayLike,
    hidden: ArrayLike,
    *,
    vocab_axis: int,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Array:
    """The RMS, over hidden states, of the Hilbert distance that `update` causes.

        √(mean over h of (max(update · h) - min(update · h))²)

    Args:
        update: An update of the head.
        hidden: Hidden states of shape (..., d).
        vocab_axis: The axis that holds the tokens.
        vocab_size: Rows from here on are padding. They count in no statistic.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        A scalar, in nats.

    References:
        - Somasundaram et al., *Toward a First-Principles Update Geometry for the Language-Model
          Head*, arXiv 2608.22253v2.

    Examples:
        >>> update, hidden = jnp.array([[1.0, 0.0], [-1.0, 0.0]]), jnp.array([[3.0, 9.0]])
        >>> float(hh.hilbert_rms(update, hidden, vocab_axis=0))
        6.0
    """
    head, hidden = _head(update, vocab_axis, vocab_size, replicated), jnp.asarray(hidden)
    if hidden.shape[-1:] != (head.width,) or hidden.size == 0:
        raise ValueError(
            f"hidden has shape {hidden.shape}, but with vocab_axis={vocab_axis} an update of shape "
            f"{head.value.shape} needs at least one state of width {head.width}. "
            "Check vocab_axis."
        )
    return measure(_hilbert_rms, head, hidden=hidden)


def maximize_separation(
    x: ArrayLike, *, vocab_axis: int, vocab_size: int | None = None, replicated: bool = False
) -> Array:
    """Moves the rows of `x` freely to maximise closest / farthest distance.

    The result is centred and has diameter 1. It is a local optimum, so `vmap` over several starts
    and keep the best. Every step visits all pairs: this is for clouds of up to a few hundred rows.

    Args:
        x: The rows to start from.
        vocab_axis: The axis that holds the tokens.
        vocab_size: Rows from here on are padding. They count in no statistic.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        The moved rows, in the shape of `x`.

    References:
        - Somasundaram, *Toward a First-Principles Update Geometry for the Language-Model Head*,
          arXiv 2608.22253v1.

    Examples:
        >>> start = jax.random.normal(jax.random.key(0), (4, 2))
        >>> square = hh.maximize_separation(start, vocab_axis=0)
        >>> round(float(hh.closest_pair(square, vocab_axis=0).distance), 3)
        0.707
    """
    head = _head(x, vocab_axis, vocab_size, replicated)
    return measure(_maximize, head, like_head=True)


def _maximize(x: Array, rows: Rows) -> Array:
    return rows.mask(map_by_token(separation.maximize, x, rows)).astype(rows.dtype)


_farthest = functools.partial(measure_by_token, pairs.farthest)
_closest = functools.partial(measure_by_token, pairs.closest)
_hilbert_rms = functools.partial(measure_by_token, hilbert.rms)
