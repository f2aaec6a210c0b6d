"""Raising closest / farthest row distance: within a trust region, or freely.

Repulsion between neighbours cannot break up a cluster of thousands of near-duplicates, which every
real head gradient has. So the constrained search first spreads the rows, each in its own direction
of a spherical code, draws the cloud in, and ascends from there.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from hilbert_head._geometry import ascent, bound, folding, pairs, rows, spherical_code
from hilbert_head._geometry.block import RowBlock, tiles
from hilbert_head._geometry.products import matmul
from hilbert_head._geometry.step import Fields, Needs, Result, step

EXACT_STEPS = 30
FREE_STEPS = 2000
GROUP = 64  # In linear time, a row meets this many others.
GROUP_RATE = 0.05
_CPU_BATCH = 8  # Groups at a time, to stay in a CPU's cache.
_TRIPS = 8  # Elsewhere a loop's trips are dear, and these few only serve to save memory.
_SKETCH = 8


def _within(shift: Array, reach: Array) -> Array:
    return shift * jnp.minimum(1, reach * rows.reciprocal(rows.norms(shift)))[..., None]


def _spread(z: Array, radii: Array, code: Array, radius: Array, reach: Array) -> Array:
    """The first shift of centred rows `z`: inwards, and along `code` with the reach that is left.

    Duplicates end up sqrt(reach² - pull²) · √2 apart in a cloud of diameter 2 (radius - pull),
    which is best at pull = reach² / radius. The radial part of `code` is dropped towards the rim,
    where it would only add to the diameter.
    """
    contraction = jnp.minimum(reach * rows.reciprocal(radius), 0.7) ** 2
    # In very few dimensions the tangent space has no room for a cluster.
    flatten = rows.reciprocal(radius**2) * (z.shape[-1] >= 8)
    code = code - z * (flatten * jnp.sum(code * z, axis=-1))[..., None]
    left = rows.root(reach**2 - (contraction * radii) ** 2)
    shift = code * (left * rows.reciprocal(rows.norms(code)))[..., None] - contraction * z
    return _within(shift, reach)


def _all_pairs_shift(z: Array, spread: Array, block: RowBlock, reach: Array) -> Array:
    before, after = ascent.log_ratio(z, block), ascent.log_ratio(z + spread, block)
    rates = reach * jnp.geomspace(0.3, 0.03, EXACT_STEPS, dtype=z.dtype)
    sharpnesses = jnp.geomspace(15, 150, EXACT_STEPS, dtype=z.dtype)
    start = jnp.where(after > before, z + spread, z)
    best, _ = ascent.ascend(start, block, lambda y: z + _within(y - z, reach), rates, sharpnesses)
    return best - z


def _nearest_in_sketch(sketch: Array, block: RowBlock) -> Array:
    """A generous estimate of the closest distance, which finds twins on any two devices."""
    sketch = block.gather(block.mask(sketch, jnp.inf))
    gaps = rows.norms(jnp.diff(sketch[jnp.argsort(sketch[:, 0])], axis=0))
    # The chance that a sketch shrinks any of 250,000 gaps this much is one in a million.
    return 64 * rows.magnitude(gaps).min()


def _linear_shift(
    rows_at: Callable[[Array], tuple[Array, Array]], sketch: Array, block: RowBlock, reach: Array
) -> Array:
    """One ascent step after the spread, among rows that a random projection puts side by side."""
    # Near pairs and opposite pairs both have similar absolute projections.
    order = jnp.argsort(block.mask(jnp.abs(sketch[:, 0]), jnp.inf))
    sharpness, eye = jnp.asarray(30, sketch.dtype), jnp.eye(GROUP, dtype=sketch.dtype)
    local = dataclasses.replace(block, axes=())

    def visit(group: Array) -> tuple[Array, Array]:
        tokens = jnp.where(group >= 0, block.tokens[group], -1)
        z, spread = rows_at(group)
        squared, real = ascent.squared_distances(z, tokens, z, tokens)
        y = z + spread
        # Forces are linear in the rows, so push and pull can be summed before one product with y.
        field = ascent.tile_field(
            eye, eye, *ascent.squared_distances(y, tokens, y, tokens), sharpness
        )
        g = matmul(ascent.gradient(field, local, sharpness)[1], y)
        rate = GROUP_RATE * reach * rows.reciprocal(rows.norms(g).max())
        before = [jnp.where(real, sign * jnp.log(squared), -jnp.inf).max() for sign in (-1, 1)]
        extremes = jnp.array([*before, field.near.extreme.max(), field.far.extreme.max()])
        return _within(spread + rate * g, reach), extremes / 2

    def sweep(batch: int) -> tuple[Array, Array]:
        shift, extremes = lax.map(jax.vmap(visit), tiles(groups, batch, -1))
        return shift.reshape(-1, block.width)[jnp.argsort(order)], extremes.max(axis=(0, 1))

    groups = tiles(order, GROUP, -1)
    shift, extremes = lax.platform_dependent(
        cpu=lambda: sweep(_CPU_BATCH), default=lambda: sweep(-(-len(groups) // _TRIPS))
    )
    near, far, new_near, new_far = block.all_max(extremes)
    near = jnp.maximum(near, -jnp.log(_nearest_in_sketch(sketch, block)))
    # Both ratios come from a sample of pairs, whose error grows as the width shrinks. Unless the
    # gain clears it, the cloud may be well spread already, and stays as it is.
    return jnp.where(near + far > new_near + new_far + 4 / block.width, shift, 0)


@step(Needs.INDEXING)
def separate(
    x: Array,
    state: Fields,
    block: RowBlock,
    *,
    max_shift: float,
    seed: int,
    exact: bool,
    alone: bool,
) -> Result:
    """Moves each row by at most `max_shift` times the longest row's length.

    As a stage `alone`, it takes any scale, and leaves room for rounding to the gradient's type.
    Otherwise the rows must be of about unit length.
    """
    if isinstance(max_shift, int | float) and max_shift == 0:
        return x, {}
    info, width = jnp.finfo(x.dtype), x.shape[1]
    x = folding.stored(x, x)
    scale = rows.inverse_scale(rows.peak(x, block)) if alone else 1
    scaled = x * scale
    longest = block.all_max(rows.norms(scaled).max())
    rounding = (1 + max_shift) * (alone * block.eps / 2 + info.eps)
    reach = longest * jnp.maximum(
        max_shift * (1 - bound.slack(width, x.dtype)) - rounding, 0
    ).astype(x.dtype)
    ball = bound.tightest_ball(scaled, block)
    radius = block.all_max(ball.radii.max())
    key = jax.random.fold_in(jax.random.key(seed), state["count"])
    code_key, sketch_key = jax.random.split(key)
    code = spherical_code.make(code_key, block.height, width, x.dtype)

    def rows_at(at: Array) -> tuple[Array, Array]:
        z = scaled[at] - ball.centre
        return z, _spread(z, ball.radii[at], code(block.index[at]), radius, reach)

    if exact or block.height <= ascent.TILE:
        z, spread = map(block.mask, rows_at(jnp.arange(len(x))))
        shift = _all_pairs_shift(z, spread, block, reach)
    else:
        probes = jax.random.normal(sketch_key, (width, _SKETCH), x.dtype) / _SKETCH**0.5
        sketch = matmul(scaled, probes) - matmul(ball.centre, probes)
        shift = _linear_shift(rows_at, sketch, block, reach)
    moved = x + jnp.where(block.count > 1, shift, 0) / scale
    return folding.stored(jnp.clip(moved, -info.max, info.max), x), {}


@step(Needs.INDEXING)
def maximize(x: Array, state: Fields, block: RowBlock) -> Result:
    """The free problem. The result is centred, and has diameter 1."""

    def standardize(y: Array) -> Array:
        y = block.mask(y - rows.mean_row(y, block))
        return y * rows.reciprocal(block.all_max(rows.norms(y).max()))

    y = standardize(x * rows.inverse_scale(rows.peak(x, block)))
    # Coincident rows feel no force, and a flat cloud none out of its plane.
    jitter = spherical_code.make(jax.random.key(0), block.height, x.shape[1], x.dtype)(block.index)
    rates = jnp.geomspace(0.2, 1e-4, FREE_STEPS, dtype=x.dtype)
    sharpnesses = jnp.geomspace(2, 2000, FREE_STEPS, dtype=x.dtype)
    start = standardize(y + 1e-2 * jitter)
    best, score = ascent.ascend(start, block, standardize, rates, sharpnesses)
    best = jnp.where(score > ascent.log_ratio(y, block), best, y)
    return best * rows.reciprocal(pairs.extreme_pair(best, block, pairs.FARTHEST).distance), {}
