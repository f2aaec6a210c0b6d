"""Logging the geometry of updates from inside an optimizer."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from hilbert_head._core import options
from hilbert_head._core.leaves import Layout
from hilbert_head._core.numerics import when
from hilbert_head._core.rows import Rows
from hilbert_head._core.sharding import measure_by_token
from hilbert_head._core.transform import Transformation, unpacked, worst, zero_count, zero_figure
from hilbert_head._geometry import bound, pairs
from hilbert_head._geometry.measure import measure
from hilbert_head._state import LeanState, LimitDiameterState, MonitoredPacedState, PacedState


class MonitorState(NamedTuple):
    """The state of `monitor_geometry`. Read it with `read_geometry`."""

    count: Array  # type: ignore[assignment]
    diameter_bound: Array
    exact_count: Array
    diameter: Array
    closest: Array


def monitor_geometry(
    exact_every: int = 0,
    *,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Passes updates through and keeps their geometry, for `read_geometry`.

    Every step records a bound on the diameter, in linear time. Of several heads, the worst is kept.
    It is the sum of the rows' two largest distances from a centre. The search ends once no centre
    could lower that by more than 0.3%, so the figure may pass `paced`'s limit by that much.

    Args:
        exact_every: With n, steps 1, n + 1, ... also search for the farthest and closest pairs.
            A search has loops of unknown length, so on a GPU the host then waits on every step.
        vocab_axis: The axis that holds the tokens. By default the leaf's name gives it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax transformation to chain after the head's optimizer. Its state is a `MonitorState`.

    Examples:
        >>> tx = optax.chain(optax.sgd(0.5), hh.monitor_geometry(exact_every=100, vocab_axis=0))
        >>> grad = jnp.array([[0.0], [2.0], [8.0]])
        >>> _, state = tx.update(grad, tx.init(grad))
        >>> {name: round(float(x), 3) for name, x in hh.read_geometry(state).items()}
        {'count': 1.0, 'diameter_bound': 4.0, 'exact_count': 1.0, 'diameter': 4.0, 'closest': 1.0}
    """
    options.number("exact_every", exact_every, below=2**31, integer=True)

    layout = Layout(vocab_axis, vocab_size, replicated)

    def init(params: optax.Params) -> MonitorState:
        layout.heads(params)  # It raises on a leaf that is no head.
        return _zeros()

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **_: Any
    ) -> tuple[optax.Updates, MonitorState]:
        if not (heads := layout.heads(updates)):
            return updates, state
        (state,) = unpacked(state, [jax.eval_shape(_zeros)])
        bounds = [measure(_bound, head) for head in heads]
        state = state._replace(
            count=optax.safe_increment(state.count), diameter_bound=worst(bounds)
        )
        if isinstance(exact_every, int) and exact_every == 0:
            return updates, state
        due = (exact_every > 0) & ((state.count - 1) % jnp.maximum(exact_every, 1) == 0)
        last = jnp.stack([state.diameter, state.closest])
        diameters, closest = zip(
            *(measure(_extremes, x, due=due, last=last) for x in heads), strict=True
        )
        return updates, state._replace(
            exact_count=jnp.where(due, state.count, state.exact_count),
            diameter=worst(diameters),
            closest=worst(closest, jnp.min),
        )

    return Transformation(init, update)


def _zeros() -> MonitorState:
    return MonitorState(zero_count(), zero_figure(), zero_count(), zero_figure(), zero_figure())


def _bound(update: Array, rows: Rows) -> Array:
    return bound.smallest_ball_bound(lax.stop_gradient(update), rows).astype(jnp.float32)


def _extremes(update: Array, rows: Rows, due: Array, last: Array) -> tuple[Array, ...]:
    """The farthest and the closest distance if a search is `due`, and else the `last` ones."""

    def on_each_device(x: Array, rows: Rows, *, due: Array, last: Array) -> Array:
        def search() -> Array:
            found = [pairs.farthest(x, rows).distance, pairs.closest(x, rows).distance]
            return jnp.stack(found).astype(last.dtype)

        return when(due, search, last)

    return tuple(
        measure_by_token(on_each_device, lax.stop_gradient(update), rows, due=due, last=last)
    )


def _find(state: optax.OptState, *classes: type) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, classes))
    return [node for node in nodes if isinstance(node, classes)]


def _figure(state: Any, name: str, count: str) -> Array:
    """The state itself holds 0 until `count` moves, which a check for finite state lets pass."""
    (value,), (steps,) = (jax.tree.leaves(getattr(state, key)) for key in (name, count))
    return jnp.where(steps > 0, value, jnp.nan)


def _worst(states: list[Any], name: str) -> Array:
    return functools.reduce(jnp.fmax, (_figure(state, name, "count") for state in states))


def read_geometry(state: optax.OptState) -> dict[str, Array]:
    """What a monitor last saw, and how hard a limit worked. A figure not yet measured is NaN.

    Args:
        state: An optimizer's state, with one `monitor_geometry` anywhere inside it, or `paced` or
            `limit_diameter`, or `lean` with `monitor=True`.

    Returns:
        From a monitor: `count`, the steps so far, and the last one's `diameter_bound`;
        `exact_count`, the step of the last exact search (0 if there was none), and the `diameter`
        and `closest` that it found. From the limits, the largest `cut_share`, the share of rows
        that the last step clipped, and `largest_debt`, the largest norm of a row's error-feedback
        residual, in clipped updates. With `monitor=True`, `paced` also gives `count` and
        `diameter_bound`, and `lean` gives those two and `cut_share`.

    Examples:
        >>> tx = hh.paced(0.5, clip=0.25, monitor=True, vocab_axis=0)
        >>> grad = jnp.array([[1.0], [-1.0]])
        >>> _, state = tx.update(grad, tx.init(grad))
        >>> round(float(hh.read_geometry(state)["diameter_bound"]), 3)
        0.25
    """
    monitors = _find(state, MonitorState)
    limits = _find(state, PacedState, MonitoredPacedState, LimitDiameterState, LeanState)
    limits = [x for x in limits if x.cut_share is not None]
    if len(monitors) > 1 or not monitors + limits:
        raise ValueError(
            f"The state holds {len(monitors)} monitors. Chain hilbert_head.monitor_geometry() "
            "after the head's optimizer or give that monitor=True, and pass a part of the state "
            "that holds just one."
        )
    seen: dict[str, Array] = {}
    if monitored := [x for x in limits if hasattr(x, "diameter_bound")]:
        (seen["count"],) = jax.tree.leaves(monitored[0].count)
        seen["diameter_bound"] = _worst(monitored, "diameter_bound")
    for monitor in monitors:
        seen = dict(zip(MonitorState._fields, jax.tree.leaves(monitor), strict=True))
        seen["diameter_bound"] = _figure(monitor, "diameter_bound", "count")
        seen |= {name: _figure(monitor, name, "exact_count") for name in ("diameter", "closest")}
    for name in ("cut_share", "largest_debt"):
        if having := [x for x in limits if hasattr(x, name)]:
            seen[name] = _worst(having, name)
    return seen
