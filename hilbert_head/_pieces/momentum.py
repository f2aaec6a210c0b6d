"""The momentum of `hilbert`, `rownorm` and `sinkhorn`.

These optimizers normalise their momentum, so its size does not reach the update. Left alone, a
spike would rule the update for hundreds of steps, and a fading momentum would give full updates.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from hilbert_head._core.numerics import reciprocal, saturated, unscaled
from hilbert_head._core.rows import Rows
from hilbert_head._pieces.spikes import ORDINARY, compared

# A large gradient that fades from the momentum within this many steps is no spike, up to this
# many times the momentum's size.
_PATIENCE, _LARGEST = 60, 32


class Momentum(NamedTuple):
    """One step of the moving average.

    Attributes:
        average: The new momentum.
        newest: What this step added to it, which is (1 - beta) g unless that is a spike.
        sizes: An upper bound on the norm of each row of `average`.
        fade: For each row, the share of its update to apply. It is 1 where there is a gradient.
        grad_norms: The norm of each row of the gradient.
        finite: Whether the whole gradient is. If not, `average` is the previous one.
    """

    average: Array
    newest: Array
    sizes: Array
    fade: Array
    grad_norms: Array
    finite: Array


def update_momentum(
    grad: Array, previous: Array, count: Array, rows: Rows, beta: Array | float
) -> Momentum:
    scale, norms = rows.scaled_norms(grad.astype(rows.dtype))
    grad, grad_norms, beta = rows.mask(grad), unscaled(scale, norms), jnp.asarray(beta, grad.dtype)
    added, held = (1 - beta) * grad_norms, unscaled(*rows.scaled_norms(previous))
    finite = rows.all_finite(added)
    all_added, all_held = rows.rms(added), rows.rms(held)
    against = compared(added, held, rows.peak(added), rows)
    limit = jnp.maximum(ORDINARY, 1 / jnp.maximum(beta**_PATIENCE, 1 / _LARGEST))

    # A spike is scaled down as a whole, which keeps the rows' relative sizes. If it is all in one
    # row, that row is still far too long, so each row also has a limit of its own.
    allowed = ORDINARY * jnp.minimum(
        added * reciprocal(all_added) * all_held, jnp.maximum(held, all_held)
    )
    spike = against.rose(limit)
    newest = jnp.where(spike, grad * scale * (allowed * reciprocal(norms)), (1 - beta) * grad)
    # The first gradient that is not zero has nothing to be compared with. It was a spike if step 2
    # is much smaller, or if the momentum, which is an average of gradients, dwarfs a later one.
    stale = ((count == 2) & against.fell(ORDINARY)) | against.fell(limit / (1 - beta))
    kept = jnp.where(stale, 0, beta)
    average = jnp.where(finite, kept * previous + newest, previous)
    sizes = saturated(kept * held + jnp.where(spike, allowed, added))

    # A row with no gradient moves in proportion to its momentum, once that has fallen below the
    # momentum of the rows that have one. If no row has one, none moves.
    of_the_others = rows.rms(jnp.where(norms > 0, held, 0))
    fade = jnp.where(norms > 0, 1, jnp.minimum(held * reciprocal(of_the_others), 1))
    return Momentum(average, newest, sizes, fade, grad_norms, finite)
