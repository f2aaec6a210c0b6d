"""The floor under a row's RMS, which keeps the tokens that never occur from being pushed down."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from hilbert_head._core.numerics import reciprocal, safe_sqrt, unscaled
from hilbert_head._core.rows import Rows

# No row counts for more than one part in this many when the norm of an occurrence is estimated.
# The commonest token of a text has about one part in fifty.
_PARTS = 16
# On pretrained models the rows' agreement is about 0.99 under hard labels, and 0.1 to 0.4 under a
# teacher.
_SOFT, _HARD = 0.75, 0.9


class Floor(NamedTuple):
    """A blend of each row's squared norm n² with its Fisher information n · k.

    Here k is the norm that one occurrence of a token gives its row. The row of an absent token has
    a norm of about k times the token's expected count. Had the token occurred as often as the model
    expects, the row's mean square would be n · k, which is far above n².

    Attributes:
        weight: The share of n · k in the blend.
        occurrence: k, as a share of the largest norm. So a floor serves gradients of any size.
        largest: As such a share too, the norm above which a row is on a scale of its own.
    """

    weight: Array
    occurrence: Array
    largest: Array

    def under(self, norms: Array, peak: Array) -> Array:
        """The root of the blend, for a gradient whose largest norm is `peak`."""
        own_scale = jnp.maximum(norms * reciprocal(peak) * reciprocal(self.largest), 1)
        blend = (1 - self.weight) * norms + self.weight * self.occurrence * own_scale * peak
        return safe_sqrt(norms) * safe_sqrt(blend)


def estimate_floor(grad: Array, scales: Array, norms: Array, rows: Rows) -> Floor:
    """From a gradient and its `Rows.scaled_norms`.

    In a small batch, most of the norms' total belongs to tokens that occur once or a few times, so
    their geometric mean, weighted by themselves, stands in for k. In a batch that covers much of
    the vocabulary, that mean overstates k, and n² is already close to the Fisher information. So
    the blend follows the share of the vocabulary that is covered, which is the mean norm over k.
    It also fades out under a teacher's soft labels, where no token is absent.
    """
    norms = unscaled(scales, norms)
    norms *= reciprocal(rows.peak(norms))
    largest = _largest_ordinary(norms, rows)
    capped = jnp.minimum(norms, largest)
    logs = jnp.log(jnp.where(capped < jnp.finfo(norms.dtype).tiny, 1, capped))
    occurrence = jnp.exp(rows.sum(capped * logs) * reciprocal(rows.sum(capped)))
    agreement = _agreement(grad, scales, capped, occurrence, rows)
    hardness = jnp.clip((agreement - _SOFT) / (_HARD - _SOFT), 0, 1)
    weight = (hardness * (1 - rows.mean(capped) * reciprocal(occurrence))) ** 2
    return Floor(weight.squeeze(), occurrence.squeeze(), largest.squeeze())


def _largest_ordinary(norms: Array, rows: Rows) -> Array:
    """The cap at which a capped row has one part in `_PARTS` of the capped norms' total.

    Without it, a row that is always large would set the floor for all others. Each round leaves
    out the rows that exceed the last cap, however large they are.
    """
    cap = rows.sum(norms) / _PARTS
    for _ in range(2):
        above = (norms > cap).astype(norms.dtype)
        cap = rows.sum((1 - above) * norms) / jnp.maximum(_PARTS - rows.sum(above), 1)
    return jnp.maximum(cap, 1e-15)  # With fewer rows than parts, all of them are left out.


def _agreement(grad: Array, scales: Array, norms: Array, occurrence: Array, rows: Rows) -> Array:
    """The share of small rows on one side of the rows' mean direction, less that on the other side.

    Under hard labels every absent token's row pushes its logit down, so nearly all of them agree.
    A teacher's probabilities lie above the student's about as often as below. No token is absent
    then, and a small row is as much of a signal as a large one.

    Label smoothing turns the very smallest rows around. So those are counted apart from the other
    small rows, and it is enough that either group agrees.
    """
    mean = rows.mean(norms)
    # A sample saves passes over the head. A 16-bit gradient is sampled before it is widened.
    (sample, scales, norms), rows = rows.sampled(grad.astype(rows.dtype), scales, norms)
    sample = lax.stop_gradient(rows.mask(sample).astype(scales.dtype) * scales)
    direction = rows.sum(sample * reciprocal(rows.norms(sample)))
    sides = jnp.sign(jnp.sum(sample * direction, 1 - rows.axis, keepdims=True))
    smallest, small = norms < mean / 2, norms < occurrence / 4
    groups = jnp.concatenate([sides * smallest, sides * (small & ~smallest)], 1 - rows.axis)
    # Adding to the count keeps a group of a few rows from deciding by chance.
    return (jnp.abs(rows.sum(groups)) / (rows.sum(jnp.abs(groups)) + 2)).max()
