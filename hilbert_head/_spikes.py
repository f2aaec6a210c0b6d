"""Telling a spike in the gradient from an ordinary step, by the running size that a state holds."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from hilbert_head._numerics import unit_scale
from hilbert_head._rows import Rows

# A gradient that is more than this many times the running size is a spike. It enters the state as
# if it were just this large. One spike then leaves little trace, and a lasting rise of the
# gradient's scale is still followed, by a factor on every step.
SPIKE = 4


class Spikes(NamedTuple):
    """Whether this step's gradient is a spike, and whether the run's first one was."""

    now: Array
    first: Array


def find_spikes(newest: Array, running: Array, count: Array, rows: Rows) -> Spikes:
    """Compares two sizes of each row, by their sums of squares. All zeros compare with nothing.

    The first gradient has nothing to be compared with, so the second step judges it.
    """
    scale, tiny = unit_scale(rows.peak(newest)), jnp.finfo(newest.dtype).tiny
    both = jnp.concatenate([newest, running], 1 - rows.axis)  # One reduction serves both.
    # The running sum may overflow, which still compares rightly, but must not underflow to zero.
    new, old = rows.sum((both * scale) ** 2 + tiny * (both > 0)).ravel()
    return Spikes(
        now=(new > SPIKE**2 * old) & (old > 0),
        first=(old > SPIKE**2 * new) & (new > 0) & (count == 2),
    )
