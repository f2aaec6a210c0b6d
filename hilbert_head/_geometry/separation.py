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

from hilbert_head._core import precision
from hilbert_head._core.numerics import (
    clip_factor,
    magnitude,
    norms,
    reciprocal,
    safe_sqrt,
    unit_scale,
)
from hilbert_head._core.precision import norm_error
from hilbert_head._core.rows import Devices, Rows
from hilbert_head._geometry import ascent, bound, pairs, spherical_code
from hilbert_head._geometry.tiles import tiles

LARGEST_SHIFT = 1e12  # The squares of much longer shifts would overflow.
EXACT_STEPS = 30
FREE_STEPS = 2000
GROUP = 64  # In linear time, a row meets this many others.
GROUP_STEP = 0.05
_CPU_BATCH = 8  # Groups at a time, to stay in a CPU's cache.
_BATCH_ENTRIES = 2**26  # An accelerator pays for each kernel, so there batches only save memory.
_SKETCH = 8


def _within(shift: Array, reach: Array) -> Array:
    return shift * clip_factor(norms(shift), reach)[..., None]


def _spread(z: Array, radii: Array, code: Array, radius: Array, reach: Array) -> Array:
    """The first shift of centred rows `z`: inwards, and along `code` with the reach that is left.

    Duplicates end up sqrt(reach² - pull²) · √2 apart in a cloud of diameter 2 (radius - pull),
    which is best at pull = reach² / radius. The radial part of `code` is dropped towards the rim,
    where it would only add to the diameter.
    """
    contraction = jnp.minimum(reach * reciprocal(radius), 0.7) ** 2
    # In very few dimensions the tangent space has no room for a cluster.
    flatten = reciprocal(radius**2) * (z.shape[-1] >= 8)
    # The direction is `code - radial * z`. Its norm and the shift's follow from one dot product for
    # each row, which saves two passes over the head.
    overlap = jnp.sum(code * z, axis=-1)
    radial = flatten * overlap
    # That formula cancels where the code is nearly radial, so it is not trusted below 0.01.
    norm = jnp.maximum(safe_sqrt(1 - 2 * radial * overlap + (radial * radii) ** 2), 0.01)
    along = safe_sqrt(reach**2 - (contraction * radii) ** 2) * reciprocal(norm)
    inwards = along * radial + contraction
    length = safe_sqrt(along**2 - 2 * along * inwards * overlap + (inwards * radii) ** 2)
    fit = clip_factor(length, reach)
    return (fit * along)[..., None] * code - (fit * inwards)[..., None] * z


def _all_pairs_shift(z: Array, spread: Array, rows: Rows, reach: Array) -> Array:
    before, after = ascent.log_ratio(z, rows), ascent.log_ratio(z + spread, rows)
    step_sizes = reach * jnp.geomspace(0.3, 0.03, EXACT_STEPS, dtype=z.dtype)
    sharpnesses = jnp.geomspace(15, 150, EXACT_STEPS, dtype=z.dtype)
    start = jnp.where(after > before, z + spread, z)
    best, _ = ascent.ascend(
        start, rows, lambda y: z + _within(y - z, reach), step_sizes, sharpnesses
    )
    return best - z


def _nearest_in_sketch(sketch: Array, rows: Rows) -> Array:
    """A generous estimate of the closest distance, which finds twins on any two devices."""
    sketch = rows.devices.gather(rows.mask(sketch, jnp.inf))
    gaps = norms(jnp.diff(sketch[jnp.argsort(sketch[:, 0])], axis=0))
    # The chance that a sketch shrinks any of 250,000 gaps this much is one in a million.
    return 64 * magnitude(gaps).min()


def _linear_shift(
    rows_at: Callable[[Array], tuple[Array, Array]], sketch: Array, rows: Rows, reach: Array
) -> Array:
    """One ascent step after the spread, among rows that a random projection puts side by side."""
    # Near pairs and opposite pairs both have similar absolute projections.
    order = jnp.argsort(rows.mask(jnp.abs(sketch[:, 0]), jnp.inf))
    sharpness, eye = jnp.asarray(30, sketch.dtype), jnp.eye(GROUP, dtype=sketch.dtype)
    local = dataclasses.replace(rows, devices=Devices())

    def visit(group: Array) -> tuple[Array, Array]:
        tokens = jnp.where(group >= 0, rows.tokens[group], -1)
        z, spread = rows_at(group)
        squared, real = ascent.squared_distances(z, tokens, z, tokens)
        y = z + spread
        after, _ = ascent.squared_distances(y, tokens, y, tokens)
        # Forces are linear in the rows, so the gradient is `weights @ y`. Each row of `weights`
        # sums to zero, so the gradient's norms follow from the distances, without a pass over y.
        field = ascent.tile_field(after, real, sharpness, lambda pull: pull.sum(1) * eye - pull)
        weights = ascent.gradient(field, local, sharpness)[1]
        squares = jnp.sum(precision.full(weights, jnp.where(real, after, 0)) * weights, axis=1) / -2
        step_size = GROUP_STEP * reach * reciprocal(safe_sqrt(squares.max()))
        moved = precision.full(eye + step_size * weights, y)
        before = [jnp.where(real, sign * jnp.log(squared), -jnp.inf).max() for sign in (-1, 1)]
        extremes = jnp.array([*before, field.near.extreme.max(), field.far.extreme.max()])
        return _within(moved - z, reach), extremes / 2

    def sweep(batch: int) -> tuple[Array, Array]:
        shift, extremes = lax.map(jax.vmap(visit), tiles(groups, batch, -1))
        return shift.reshape(-1, rows.width)[jnp.argsort(order)], extremes.max(axis=(0, 1))

    groups = tiles(order, GROUP, -1)
    batches = -(-order.size * rows.width // _BATCH_ENTRIES)
    shift, extremes = lax.platform_dependent(
        cpu=lambda: sweep(_CPU_BATCH), default=lambda: sweep(-(-len(groups) // batches))
    )
    near, far, new_near, new_far = rows.devices.max(extremes)
    near = jnp.maximum(near, -jnp.log(_nearest_in_sketch(sketch, rows)))
    # Both ratios come from a sample of pairs, whose error grows as the width shrinks. Unless the
    # gain clears it, the cloud may be well spread already, and stays as it is.
    return jnp.where(near + far > new_near + new_far + 4 / rows.width, shift, 0)


def shift(
    x: Array,
    rows: Rows,
    max_shift: Array | float,
    seed: Array | int,
    count: Array,
    *,
    exact: bool = False,
    roundoff: float = 0,
) -> Array:
    """How to move each row of `x`, by at most `max_shift` times the largest row norm.

    The rows must be of moderate size. The limit also holds after the moved rows have been rounded
    by a relative `roundoff`.
    """
    if isinstance(max_shift, int | float) and max_shift == 0:
        return jnp.zeros_like(x)
    axis, (x, rows) = rows.axis, rows.tokens_first(x)
    rounding = (1 + max_shift) * (roundoff + float(jnp.finfo(x.dtype).eps))
    share = jnp.maximum(max_shift * (1 - norm_error(rows.width, x.dtype)) - rounding, 0)
    reach = rows.max(rows.norms(x)) * share.astype(x.dtype)
    ball = bound.tightest_ball(x, rows)
    radius = rows.max(ball.radii)
    code_key, sketch_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), count))
    code = spherical_code.make(code_key, rows.height, rows.width, x.dtype)

    def rows_at(at: Array) -> tuple[Array, Array]:
        z = x[at] - ball.centre
        return z, _spread(z, ball.radii[at], code(rows.index[at]), radius, reach)

    if exact or rows.height <= ascent.TILE:
        z, spread = map(rows.mask, rows_at(jnp.arange(len(x))))
        found = _all_pairs_shift(z, _within(spread, reach), rows, reach)
    else:
        probes = jax.random.normal(sketch_key, (rows.width, _SKETCH), x.dtype) / _SKETCH**0.5
        sketch = precision.full(x, probes) - precision.full(ball.centre, probes)
        found = _linear_shift(rows_at, sketch, rows, reach)
    return jnp.moveaxis(jnp.where(rows.count > 1, found, 0), 0, axis)


def maximize(x: Array, rows: Rows) -> Array:
    """The free problem. The result is centred, and has diameter 1."""
    axis, (x, rows) = rows.axis, rows.tokens_first(x)

    def standardize(y: Array) -> Array:
        y = rows.mask(y - rows.mean(y))
        return y * reciprocal(rows.devices.max(norms(y).max()))

    y = standardize(x * unit_scale(rows.peak(x)))
    # Coincident rows feel no force, and a flat cloud none out of its plane.
    jitter = spherical_code.make(jax.random.key(0), rows.height, x.shape[1], x.dtype)(rows.index)
    step_sizes = jnp.geomspace(0.2, 1e-4, FREE_STEPS, dtype=x.dtype)
    sharpnesses = jnp.geomspace(2, 2000, FREE_STEPS, dtype=x.dtype)
    start = standardize(y + 1e-2 * jitter)
    best, score = ascent.ascend(start, rows, standardize, step_sizes, sharpnesses)
    best = jnp.where(score > ascent.log_ratio(y, rows), best, y)
    return jnp.moveaxis(best * reciprocal(pairs.farthest(best, rows).distance), 0, axis)
