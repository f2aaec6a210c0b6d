"""An upper bound on the diameter in linear time, from the triangle inequality.

For any centre, the two largest distances from it sum to at least the diameter.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from hilbert_head._core.numerics import reciprocal, unit_scale, when
from hilbert_head._core.precision import norm_error
from hilbert_head._core.rows import Rows

# `hilbert` keeps its own bound at least 0.39% below the learning rate, so a bound that is this
# tight is within the learning rate too.
_TOLERANCE, _MAX_ROUNDS = 0.003, 200


class _Weighing(NamedTuple):
    logits: Array  # Of the rows' weights.
    squares: Array  # Each row's squared distance from the weighted mean.
    variance: Array


class Ball(NamedTuple):
    """A centre, the (n,) distances from it, and the bound that they prove."""

    centre: Array
    radii: Array
    bound: Array


def _largest(values: Array, rows: Rows) -> tuple[Array, Array]:
    """The largest value, and an (n,) mask that is true at just one row that has it."""
    top = rows.devices.max(values.max())
    first = rows.devices.min(jnp.where(values == top, rows.index, rows.height).min())
    return top, rows.index == first


def two_largest(radii: Array, rows: Rows) -> Array:
    """The sum of the two largest of the (n,) `radii`, which are zero on padding."""
    top, here = _largest(radii, rows)
    return jnp.where(rows.count > 1, top + rows.devices.max(jnp.where(here, 0, radii).max()), 0)


def distances(x: Array, centre: Array, rows: Rows) -> Array:
    return rows.mask(rows.norms(x - centre).ravel())


def outermost(x: Array, radii: Array, rows: Rows) -> Array:
    """The row with the largest radius, on whichever device it is."""
    radii = rows.mask(radii, -1)
    if not rows.devices.axes:
        # On a GPU, XLA turns a lookup of one row into a slice, for which it gathers a sharded head
        # onto every device. It leaves a lookup of two rows alone, and sends only those.
        twice = jnp.take(x, radii.argmax(keepdims=True).repeat(2), rows.axis)
        return twice.max(rows.axis, keepdims=True)
    here = _largest(radii, rows)[1]
    return rows.devices.sum(here.any() * jnp.take(x, here.argmax(keepdims=True), rows.axis))


def _proven(radii: Array, rows: Rows) -> Array:
    return two_largest(radii, rows) * (1 + norm_error(rows.width, radii.dtype))


def ball_around(x: Array, centre: Array, rows: Rows) -> Ball:
    radii = distances(x, centre, rows)
    return Ball(centre, radii, _proven(radii, rows))


def tightest_ball(x: Array, rows: Rows) -> Ball:
    """The best of four centres, for an `x` that is already scaled.

    The origin suits unit rows, the mean suits a cloud with an offset, the midpoint of a far pair
    suits one with outliers, and a point between the last two suits a lopsided one.
    """
    mean = rows.mean(x)
    one_end = outermost(x, distances(x, mean, rows), rows)
    midpoint = (one_end + outermost(x, distances(x, one_end, rows), rows)) / 2
    centres = [mean, jnp.zeros_like(mean), midpoint, (midpoint + mean) / 2]
    # Judging all four at once takes a quarter of the kernels.
    radii = jnp.stack([distances(x, centre, rows) for centre in centres])
    bounds = jax.vmap(lambda each: _proven(each, rows))(radii)
    best = bounds.argmin()
    return Ball(jnp.stack(centres)[best], radii[best], bounds[best])


def measuring_scale(x: Array, rows: Rows) -> Array:
    """Brings the largest entry near 2³⁰, so that a far smaller difference still has a square."""
    return unit_scale(rows.peak(x) * 2.0**-30)


def diameter_bound(x: Array, rows: Rows) -> Array:
    scale = measuring_scale(x, rows)
    return tightest_ball(x * scale, rows).bound * reciprocal(scale)


def smallest_ball_bound(x: Array, rows: Rows) -> Array:
    """A bound that no choice of centre would lower by more than 0.3%.

    Give the rows weights that sum to 1. Their variance about their weighted mean is at most the
    squared radius of the smallest ball round them, and equals it at the best weights. So shift
    weight to far rows (mirror ascent) until the best bound so far is near what the variance allows.
    """
    scale = measuring_scale(x, rows)
    x *= scale

    def weigh(logits: Array) -> tuple[_Weighing, Array]:
        weights = rows.mask(jnp.exp(logits - rows.mask(logits, -jnp.inf).max()))
        weights /= weights.sum()
        ball = ball_around(x, rows.sum(jnp.expand_dims(weights, 1 - rows.axis) * x), rows)
        return _Weighing(logits, ball.radii**2, jnp.sum(weights * ball.radii**2)), ball.bound

    def improve(step_size: Array, best: Array, old: _Weighing) -> tuple[Array, Array, _Weighing]:
        new, found = weigh(old.logits + step_size * old.squares / old.squares.max())
        better = new.variance > old.variance
        kept = optax.tree.where(better, new, old)
        return step_size * jnp.where(better, 1.5, 1 / 3), jnp.minimum(best, found), kept

    def one_round(_: Array, carry: tuple[Array, Array, _Weighing]) -> tuple:
        loose = carry[1] > 2 * (1 + _TOLERANCE) * jnp.sqrt(carry[2].variance)
        return when(loose, lambda: improve(*carry), carry)

    # A `while_loop` would make the host wait for a GPU in every round. This loop has a known
    # length, and skips the work once the bound is tight.
    even = weigh(jnp.zeros_like(rows.index, x.dtype))[0]
    start = jnp.asarray(4, x.dtype), tightest_ball(x, rows).bound, even
    return lax.fori_loop(0, _MAX_ROUNDS, one_round, start)[1] * reciprocal(scale)
