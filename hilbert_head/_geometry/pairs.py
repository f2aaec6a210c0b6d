"""The farthest and the closest pair of rows, by one tiled branch-and-bound search.

Rows are sorted by their distance from a centre and cut into tiles. Those distances bound what any
two tiles can hold, so tile pairs are visited best first, until none can beat the best pair so far.
Within a tile pair a matrix product only nominates rows: norms minus dot products cancels worst just
where rows are close, so every reported distance comes from a subtraction.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from hilbert_head._core import precision
from hilbert_head._core.numerics import reciprocal
from hilbert_head._core.precision import norm_error
from hilbert_head._core.rows import Rows
from hilbert_head._geometry import bound
from hilbert_head._geometry.tiles import tiles

TILE = 512
FARTHEST, CLOSEST = 1, -1

# A pair is passed over if it cannot improve the squared distance by this share.
_TOLERANCE = {FARTHEST: 1e-5, CLOSEST: 1e-3}


class Pair(NamedTuple):
    """Two rows of a matrix, as `farthest_pair` and `closest_pair` return them.

    Attributes:
        distance: The Euclidean distance between them.
        i: The lower of their indices.
        j: The higher.
    """

    distance: Array
    i: Array
    j: Array


class _Best(NamedTuple):
    score: Array  # The squared distance, negated in a search for the closest pair.
    i: Array
    j: Array


def _to_beat(best: _Best, sign: int) -> Array:
    return best.score * (1 + sign * _TOLERANCE[sign])


def _search_tile(
    a: Array, a_tokens: Array, b: Array, b_tokens: Array, best: _Best, sign: int
) -> _Best:
    # Measuring from a nearby row keeps the product accurate inside a tight cluster.
    u, v = (a - a[0], b - a[0]) if sign == CLOSEST else (a, b)
    grown = sign + norm_error(a.shape[1], a.dtype)
    u_term = jnp.where(a_tokens >= 0, grown * jnp.sum(u * u, axis=1), -jnp.inf)
    v_term = jnp.where(b_tokens >= 0, grown * jnp.sum(v * v, axis=1), -jnp.inf)
    hopes = v_term - 2 * sign * precision.full(u, v.T)
    hope = u_term + jnp.where(a_tokens[:, None] == b_tokens, -jnp.inf, hopes).max(axis=1)
    if sign == CLOSEST:
        hope = jnp.minimum(hope, 0)

    def settle(carry: tuple[Array, _Best]) -> tuple[Array, _Best]:
        hope, best = carry
        i = hope.argmax()
        scores = sign * jnp.sum((b - a[i]) ** 2, axis=1)
        scores = jnp.where((b_tokens >= 0) & (b_tokens != a_tokens[i]), scores, -jnp.inf)
        j = scores.argmax()
        found = _Best(scores[j], a_tokens[i], b_tokens[j])
        best = lax.cond(found.score > best.score, lambda: found, lambda: best)
        return hope.at[i].set(-jnp.inf), best

    return lax.while_loop(lambda c: c[0].max() > _to_beat(c[1], sign), settle, (hope, best))[1]


def _search_blocks(
    ours: tuple[Array, ...], theirs: tuple[Array, ...], same: Array, best: _Best, sign: int
) -> _Best:
    (a, a_tokens, a_low, a_high), (b, b_tokens, b_low, b_high) = ours, theirs
    if sign == FARTHEST:
        hope = (a_high[:, None] + b_high) ** 2
    else:
        hope = -(jnp.maximum(jnp.maximum(a_low[:, None] - b_high, b_low - a_high[:, None]), 0) ** 2)
    count = len(a)
    skip = (a_tokens[:, :1] < 0) | (b_tokens[:, 0] < 0) | (same & jnp.tri(count, k=-1, dtype=bool))
    hope = jnp.append(jnp.where(skip, -jnp.inf, hope).ravel(), -jnp.inf)
    order = jnp.argsort(-hope).astype(jnp.int32)

    def visit(carry: tuple[Array, _Best]) -> tuple[Array, _Best]:
        k, best = carry
        p, q = jnp.divmod(order[k], count)
        return k + 1, _search_tile(a[p], a_tokens[p], b[q], b_tokens[q], best, sign)

    start = (jnp.int32(0), best)
    return lax.while_loop(lambda c: hope[order[c[0]]] > _to_beat(c[1], sign), visit, start)[1]


def _best_for_pruning(x: Array, mean: bound.Ball, rows: Rows) -> bound.Ball:
    """`mean` or the tightest ball: whichever leaves fewer tile pairs that might be the farthest.

    In a sign update, all rows lie on the tightest ball's rim, but most lie near the mean.
    """
    end = bound.outermost(x, mean.radii, rows)
    reached = rows.devices.max(bound.distances(x, end, rows).max())

    def left(ball: bound.Ball) -> Array:
        high = jnp.sort(ball.radii)[::-TILE] * (1 + norm_error(rows.width, x.dtype))
        hope = (high[:, None] + high) ** 2
        return rows.devices.sum(jnp.sum(hope > reached**2 * (1 + _TOLERANCE[FARTHEST])))

    tightest = bound.tightest_ball(x, rows)
    return optax.tree.where(left(mean) < left(tightest), mean, tightest)


def _sorted_tiles(x: Array, rows: Rows, sign: int) -> tuple[Array, ...]:
    """Tiles of rows, their tokens, and each tile's least and greatest radius."""
    ball = bound.ball_around(x, rows.mean(x), rows)
    if sign == FARTHEST:
        ball = _best_for_pruning(x, ball, rows)
    size = min(TILE, len(x))
    order = tiles(jnp.argsort(rows.mask(-ball.radii, jnp.inf)), size, -1)
    tokens = jnp.where(order >= 0, rows.tokens[order], -1)
    radii, slack = ball.radii[order], norm_error(rows.width, x.dtype)
    low = jnp.where(tokens >= 0, radii, jnp.inf).min(axis=1) * (1 - slack)
    high = jnp.where(tokens >= 0, radii, 0).max(axis=1) * (1 + slack)
    # Centring rounds each row by a share of the diameter, which could exceed the closest distance.
    return x[order] - ball.centre if sign == FARTHEST else x[order], tokens, low, high


def farthest(x: Array, rows: Rows) -> Pair:
    return _extreme_pair(*rows.tokens_first(x), FARTHEST)


def closest(x: Array, rows: Rows) -> Pair:
    return _extreme_pair(*rows.tokens_first(x), CLOSEST)


def _extreme_pair(x: Array, rows: Rows, sign: int) -> Pair:
    """Across devices, each one's rows travel round a ring."""
    scale = bound.measuring_scale(x, rows)
    ours = _sorted_tiles(jnp.where(jnp.isnan(scale), 0, x * scale), rows, sign)

    def agree(best: _Best) -> _Best:
        score = rows.devices.max(best.score)
        winner = rows.devices.min(
            jnp.where(best.score == score, rows.devices.rank(), rows.devices.size)
        )
        i, j = (
            rows.devices.max(jnp.where(winner == rows.devices.rank(), k, 0))
            for k in (best.i, best.j)
        )
        return _Best(score, i, j)

    def hop(step: Array, carry: tuple[tuple[Array, ...], _Best]) -> tuple[tuple[Array, ...], _Best]:
        theirs, best = carry
        return rows.devices.pass_on(theirs), agree(
            _search_blocks(ours, theirs, step == 0, best, sign)
        )

    best = _Best(jnp.array(-jnp.inf, x.dtype), jnp.int32(0), jnp.int32(0))
    if rows.devices.axes:  # Half a turn brings every two blocks together.
        best = lax.fori_loop(0, rows.devices.size // 2 + 1, hop, (ours, best))[1]
    else:
        best = _search_blocks(ours, ours, jnp.array(True), best, sign)
    distance = jnp.sqrt(jnp.maximum(sign * best.score, 0)) * reciprocal(scale)
    return Pair(distance, jnp.minimum(best.i, best.j), jnp.maximum(best.i, best.j))
