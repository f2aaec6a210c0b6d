"""Logging the geometry of updates from inside an optimizer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from hilbert_head import _options, _state
from hilbert_head._leaf import Kernel, Layout
from hilbert_head._transforms import Transformation
from hilbert_head.geometry import bound, pairs
from hilbert_head.geometry.share import Share


class MonitorState(NamedTuple):
    count: Array  # type: ignore[assignment]
    diameter_bound: Array
    exact_count: Array
    diameter: Array
    closest: Array


def _extremes(x: Array, share: Share, due: Array) -> Array:
    def search() -> Array:
        signs = (pairs.FARTHEST, pairs.CLOSEST)
        return jnp.stack([pairs.extreme_pair(x, share, sign).distance for sign in signs])

    return lax.cond(due, search, lambda: jnp.zeros(2, x.dtype))


def _worst(values: list[Array], pick: Any) -> Array:
    stacked = jnp.stack(values).astype(jnp.float32)
    return jnp.where(jnp.isnan(stacked).any(), jnp.nan, pick(stacked))


def monitor_geometry(
    exact_every: int = 0,
    *,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Passes updates through and keeps their geometry, for `read_geometry`.

    Every step records `diameter_bound`, in linear time. With `exact_every=n`, steps 1, n + 1, ...
    also search for the farthest and closest pairs. Of several heads, it keeps the worst figures.

    >>> tx = optax.chain(optax.sgd(0.5), hh.monitor_geometry(exact_every=100, vocab_axis=0))
    >>> grad = jnp.array([[0.0], [2.0], [8.0]])
    >>> _, state = tx.update(grad, tx.init(grad))
    >>> {name: round(float(x), 3) for name, x in hh.read_geometry(state).items()}
    {'count': 1.0, 'diameter_bound': 4.0, 'exact_count': 1.0, 'diameter': 4.0, 'closest': 1.0}
    """
    _options.number("exact_every", exact_every, below=2**31, integer=True)
    layout = Layout(vocab_axis, vocab_size, replicated)

    def init(params: Any) -> MonitorState:
        layout.heads(params)
        a, b, c = (jnp.zeros((), jnp.float32) for _ in range(3))
        return MonitorState(_state.zero_count(), a, _state.zero_count(), b, c)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        heads = layout.heads(updates)
        _state.check(state, MonitorState, heads)
        new = state._replace(count=optax.safe_increment(state.count))
        if not heads:
            return updates, new
        bounds = [head.apply(Kernel(bound.diameter_bound, outputs=0)) for head in heads]
        new = new._replace(diameter_bound=_worst(bounds, jnp.max))
        if isinstance(exact_every, int) and exact_every == 0:
            return updates, new
        due = (exact_every > 0) & (state.count % jnp.maximum(exact_every, 1) == 0)
        found = [head.apply(Kernel(_extremes, 0, whole_rows=True), due=due) for head in heads]
        return updates, new._replace(
            exact_count=jnp.where(due, new.count, state.exact_count),
            diameter=jnp.where(due, _worst([x[0] for x in found], jnp.max), state.diameter),
            closest=jnp.where(due, _worst([x[1] for x in found], jnp.min), state.closest),
        )

    return Transformation(init, update)


def read_geometry(state: Any) -> dict[str, Array]:
    """What the `monitor_geometry` anywhere inside an optimizer's `state` last saw.

    Returns:
        `count`, the steps so far, and the last one's `diameter_bound`; `exact_count`, the step of
        the last exact search (0 if there was none), and the `diameter` and `closest` that it found.
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, MonitorState))
    monitors = [node for node in nodes if isinstance(node, MonitorState)]
    if len(monitors) != 1:
        raise ValueError(
            f"The state holds {len(monitors)} monitors. Chain hilbert_head.monitor_geometry() "
            "after the head's optimizer, and pass a part of the state that holds just one."
        )
    return dict(zip(MonitorState._fields, jax.tree.leaves(monitors[0]), strict=True))
