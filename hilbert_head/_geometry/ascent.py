"""Gradient ascent on log(closest / farthest), with both extremes softened.

With l = log d² for each pair, the objective is softmin(l) - softmax(l) at a given sharpness. Its
gradient pushes near pairs apart and pulls far pairs together. Sums over pairs are accumulated a
tile at a time, each row against its own running extreme, as in flash attention.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from hilbert_head._core import precision
from hilbert_head._core.numerics import reciprocal, safe_sqrt
from hilbert_head._core.rows import Rows
from hilbert_head._geometry.tiles import tiles

TILE = 256
_NO_PAIR = -1e4  # Below any ±log d², yet finite, so that differences of it are zero.


class Side(NamedTuple):
    """For each row, a softmax over its partners of `sharpness * sign * log d²`."""

    extreme: Array  # The largest sign * log d², which the sums below are relative to.
    mass: Array
    force: Array


class Field(NamedTuple):
    near: Side
    far: Side


def squared_distances(a: Array, a_tokens: Array, b: Array, b_tokens: Array) -> tuple[Array, Array]:
    """d² between two tiles of a centred, scaled cloud, and which entries are pairs of tokens."""
    size = jnp.sum(a * a, axis=1)[:, None] + jnp.sum(b * b, axis=1)
    floor = jnp.finfo(a.dtype).eps * size + 1e-20
    real = (a_tokens[:, None] >= 0) & (b_tokens >= 0) & (a_tokens[:, None] != b_tokens)
    # The other entries are 1, since dividing by a tiny number has no finite derivative.
    return jnp.where(real, jnp.maximum(size - 2 * precision.full(a, b.T), floor), 1), real


def tile_field(
    squared: Array, real: Array, sharpness: Array, force_of: Callable[[Array], Array]
) -> Field:
    """What one tile does to another, given their `squared_distances`.

    `force_of` turns each pair's pull into each row's sum of pull × (that row - its partner).
    """
    logs = jnp.log(squared)

    def side(sign: int) -> Side:
        scores = jnp.where(real, sign * logs, _NO_PAIR)
        extreme = scores.max(axis=1)
        weights = jnp.where(real, jnp.exp(sharpness * (scores - extreme[:, None])), 0)
        return Side(extreme, weights.sum(1), force_of(weights / squared))

    return Field(side(-1), side(1))


def _merge(old: Side, new: Side, sharpness: Array) -> Side:
    extreme = jnp.maximum(old.extreme, new.extreme)
    u, v = (jnp.exp(sharpness * (side.extreme - extreme)) for side in (old, new))
    force = u[..., None] * old.force + v[..., None] * new.force
    return Side(extreme, u * old.mass + v * new.mass, force)


def _all_pairs_field(y: Array, rows: Rows, sharpness: Array) -> Field:
    size = min(TILE, len(y))
    ours = (tiles(y, size), tiles(rows.tokens, size, -1))

    def meet(field: Field, a: tuple[Array, ...], b: tuple[Array, ...]) -> Field:
        def force_of(pull: Array) -> Array:
            return pull.sum(1)[:, None] * a[0] - precision.full(pull, b[0])

        new = tile_field(*squared_distances(*a, *b), sharpness, force_of)
        return Field(_merge(field.near, new.near, sharpness), _merge(field.far, new.far, sharpness))

    def hop(_: Array, carry: tuple[Field, tuple[Array, ...]]) -> tuple[Field, tuple[Array, ...]]:
        field, theirs = carry

        def sweep(item: tuple[Field, tuple[Array, ...]]) -> Field:
            return lax.scan(lambda f, b: (meet(f, item[1], b), None), item[0], theirs)[0]

        return lax.map(sweep, (field, ours)), rows.devices.pass_on(theirs)

    zeros = jnp.zeros(ours[1].shape, y.dtype)
    empty = Side(zeros + _NO_PAIR, zeros, jnp.zeros_like(ours[0]))
    field = lax.fori_loop(0, rows.devices.size, hop, (Field(empty, empty), ours))[0]
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(y)], field)


def gradient(field: Field, rows: Rows, sharpness: Array) -> tuple[Array, Array]:
    """log(closest / farthest) over the pairs in `field`, and the direction that raises it."""

    def reduce(side: Side) -> tuple[Array, Array]:
        extreme = rows.devices.max(side.extreme.max())
        weight = jnp.exp(sharpness * (side.extreme - extreme))
        weight *= reciprocal(rows.devices.sum(jnp.sum(weight * side.mass)))
        return extreme, weight[:, None] * side.force

    (near, push), (far, pull) = reduce(field.near), reduce(field.far)
    return -(near + far) / 2, push - pull


def ascend(
    y: Array,
    rows: Rows,
    project: Callable[[Array], Array],
    step_sizes: Array,
    sharpnesses: Array,
) -> tuple[Array, Array]:
    """Projected Adam over all pairs, with one second moment a row.

    Returns the best cloud that it saw, the start included, and that cloud's log ratio.
    """

    def step(carry: Any, knobs: tuple[Array, Array]) -> tuple[Any, None]:
        y, momentum, power, best, best_score = carry
        step_size, sharpness = knobs
        score, g = gradient(_all_pairs_field(y, rows, sharpness), rows, sharpness)
        best, best_score = jnp.where(score > best_score, y, best), jnp.maximum(score, best_score)
        momentum = 0.8 * momentum + 0.2 * g
        power = 0.95 * power + 0.05 * jnp.sum(g * g, axis=1, keepdims=True)
        # The floor keeps rows that are in no extreme pair from wandering at full speed.
        speed = step_size * reciprocal(safe_sqrt(power + 1e-6 * rows.devices.max(power.max())))
        return (project(y + speed * momentum), momentum, power, best, best_score), None

    start = (y, jnp.zeros_like(y), jnp.zeros_like(y[:, :1]), y, jnp.array(-jnp.inf, y.dtype))
    *_, best, best_score = lax.scan(step, start, (step_sizes, sharpnesses))[0]
    return best, best_score


def log_ratio(y: Array, rows: Rows) -> Array:
    """log(closest / farthest) over all pairs, as the ascent sees it."""
    one = jnp.ones((), y.dtype)
    score = gradient(_all_pairs_field(y, rows, one), rows, one)[0]
    # Coincident rows all lie at the floor of `squared_distances`, which would pass for a simplex.
    return jnp.where(rows.are_equal(y, jnp.finfo(y.dtype).eps), -jnp.inf, score)
