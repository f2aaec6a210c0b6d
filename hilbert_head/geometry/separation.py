"""Raising closest / farthest row distance: within a trust region, or freely.

Repulsion between neighbours cannot break up a cluster of thousands of near-duplicates, which every
real head gradient has. So the constrained search starts with a kick that sends each row in its own
direction of a spherical code and draws the cloud in, and ascends from there.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from hilbert_head.geometry import ascent, bound, pairs, rows, spherical_code
from hilbert_head.geometry.share import Share, tiles

EXACT_STEPS = 30
FREE_STEPS = 2000
BLOCK = 64  # In linear time, a row meets this many others.
BLOCK_RATE = 0.05
_BATCH = 8
_SKETCH = 8


def _within(shift: Array, reach: Array) -> Array:
    return shift * jnp.minimum(1, reach * rows.reciprocal(rows.norms(shift)))[..., None]


def _kick(z: Array, radii: Array, code: Array, radius: Array, reach: Array) -> Array:
    """The first shift of centred rows `z`: inwards, and along `code` with the reach that is left.

    Duplicates end up sqrt(reach² - pull²) · √2 apart in a cloud of diameter 2 (radius - pull),
    which is best at pull = reach² / radius. The radial part of `code` is dropped towards the rim,
    where it would only add to the diameter.
    """
    contraction = jnp.minimum(reach * rows.reciprocal(radius), 0.7) ** 2
    # In very few dimensions the tangent space has no room for a cluster.
    flatten = rows.reciprocal(radius**2) * (z.shape[-1] >= 8)
    code = code - z * (flatten * jnp.sum(code * z, axis=-1))[..., None]
    left = jnp.sqrt(jnp.maximum(reach**2 - (contraction * radii) ** 2, 0))
    shift = code * (left * rows.reciprocal(rows.norms(code)))[..., None] - contraction * z
    return _within(shift, reach)


def _all_pairs_shift(z: Array, kick: Array, share: Share, reach: Array) -> Array:
    still, kicked = ascent.log_ratio(z, share), ascent.log_ratio(z + kick, share)
    rates = reach * jnp.geomspace(0.3, 0.03, EXACT_STEPS, dtype=z.dtype)
    sharpnesses = jnp.geomspace(15, 150, EXACT_STEPS, dtype=z.dtype)
    start = jnp.where(kicked > still, z + kick, z)
    best, _ = ascent.ascend(start, share, lambda y: z + _within(y - z, reach), rates, sharpnesses)
    return best - z


def _nearest_in_sketch(sketch: Array, share: Share) -> Array:
    """A generous estimate of the closest distance, which finds twins on any two devices."""
    sketch = share.gather(share.mask(sketch, jnp.inf))
    gaps = rows.norms(jnp.diff(sketch[jnp.argsort(sketch[:, 0])], axis=0))
    # The chance that a sketch shrinks any of 250,000 gaps this much is one in a million.
    return 64 * rows.magnitude(gaps).min()


def _linear_shift(
    rows_at: Callable[[Array], tuple[Array, Array]], sketch: Array, share: Share, reach: Array
) -> Array:
    """One ascent step after the kick, among rows that a random projection puts side by side."""
    # Near pairs and opposite pairs both have similar absolute projections.
    order = jnp.argsort(share.mask(jnp.abs(sketch[:, 0]), jnp.inf))
    sharpness, eye = jnp.asarray(30, sketch.dtype), jnp.eye(BLOCK, dtype=sketch.dtype)

    def visit(block: Array) -> tuple[Array, Array]:
        tokens = jnp.where(block >= 0, share.tokens[block], -1)
        z, kick = rows_at(block)
        squared, real = ascent.squared_distances(z, tokens, z, tokens)
        y = z + kick
        # Forces are linear in the rows, so push and pull can be summed before one product with y.
        field = ascent.tile_field(
            eye, eye, *ascent.squared_distances(y, tokens, y, tokens), sharpness
        )
        g = rows.matmul(ascent.gradient(field, Share.whole(BLOCK), sharpness)[1], y)
        step = BLOCK_RATE * reach * rows.reciprocal(rows.norms(g).max())
        before = [jnp.where(real, sign * jnp.log(squared), -jnp.inf).max() for sign in (-1, 1)]
        extremes = jnp.array([*before, field.near.extreme.max(), field.far.extreme.max()])
        return _within(kick + step * g, reach), extremes / 2

    shift, extremes = lax.map(jax.vmap(visit), tiles(tiles(order, BLOCK, -1), _BATCH, -1))
    near, far, kicked_near, kicked_far = share.max(extremes.max(axis=(0, 1)))
    near = jnp.maximum(near, -jnp.log(_nearest_in_sketch(sketch, share)))
    # Both ratios come from a sample of pairs, whose error grows as the width shrinks. Unless the
    # gain clears it, the cloud may be well spread already, and stays as it is.
    width = shift.shape[-1]
    gains = near + far > kicked_near + kicked_far + 4 / width
    return jnp.where(gains, shift.reshape(-1, width)[jnp.argsort(order)], 0)


def separate(
    x: Array,
    share: Share,
    max_shift: ArrayLike,
    *,
    seed: ArrayLike,
    count: Array,
    exact: bool,
    eps: float,
) -> Array:
    """Moves each row by at most `max_shift` times the longest row's length.

    That still holds once the result is rounded to a type whose epsilon is `eps`.
    """
    if isinstance(max_shift, int | float) and max_shift == 0:
        return x
    info, width = jnp.finfo(x.dtype), x.shape[1]
    scale = rows.inverse_scale(rows.peak(x, share))
    scaled = x * scale
    longest = share.max(rows.norms(scaled).max())
    rounding = (1 + max_shift) * (eps / 2 + info.eps)
    reach = longest * jnp.maximum(max_shift * (1 - bound.slack(x)) - rounding, 0).astype(x.dtype)
    ball = bound.tightest_ball(scaled, share)
    radius = share.max(ball.radii.max())
    code_key, sketch_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), count))
    code = spherical_code.make(code_key, share.height, width, x.dtype)

    def rows_at(at: Array) -> tuple[Array, Array]:
        z = scaled[at] - ball.centre
        return z, _kick(z, ball.radii[at], code(share.index[at]), radius, reach)

    if exact or share.height <= ascent.TILE:
        z, kick = map(share.mask, rows_at(jnp.arange(len(x))))
        shift = _all_pairs_shift(z, kick, share, reach)
    else:
        probes = jax.random.normal(sketch_key, (width, _SKETCH), x.dtype) / _SKETCH**0.5
        sketch = rows.matmul(scaled, probes) - rows.matmul(ball.centre, probes)
        shift = _linear_shift(rows_at, sketch, share, reach)
    moved = x + jnp.where(share.count > 1, shift, 0) / scale
    return share.mask(jnp.clip(moved, -info.max, info.max))


def maximize(x: Array, share: Share) -> Array:
    """The free problem. The result is centred, and has diameter 1."""

    def standardize(y: Array) -> Array:
        y = share.mask(y - rows.mean_row(y, share))
        return y * rows.reciprocal(share.max(rows.norms(y).max()))

    y = standardize(x * rows.inverse_scale(rows.peak(x, share)))
    # Coincident rows feel no force, and a flat cloud none out of its plane.
    jitter = spherical_code.make(jax.random.key(0), share.height, x.shape[1], x.dtype)(share.index)
    rates = jnp.geomspace(0.2, 1e-4, FREE_STEPS, dtype=x.dtype)
    sharpnesses = jnp.geomspace(2, 2000, FREE_STEPS, dtype=x.dtype)
    start = standardize(y + 1e-2 * jitter)
    best, score = ascent.ascend(start, share, standardize, rates, sharpnesses)
    best = jnp.where(score > ascent.log_ratio(y, share), best, y)
    return best * rows.reciprocal(pairs.extreme_pair(best, share, pairs.FARTHEST).distance)
