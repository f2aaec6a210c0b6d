"""The Hilbert distance between softmax distributions."""

import jax.numpy as jnp
from jax import Array, lax

from hilbert_head._core import precision
from hilbert_head._core.numerics import magnitude, unit_scale
from hilbert_head._core.rows import Rows


def distance(logits_a: Array, logits_b: Array) -> Array:
    """The range of the difference over the last axis, without tokens that both sides mask."""
    kept = ~(jnp.isneginf(logits_a) & jnp.isneginf(logits_b))
    change = logits_a - logits_b
    spread = jnp.where(kept, change, -jnp.inf).max(-1) - jnp.where(kept, change, jnp.inf).min(-1)
    return jnp.where((kept & jnp.isnan(change)).any(-1), jnp.nan, spread)


def rms(update: Array, rows: Rows, hidden: Array) -> Array:
    """The RMS over the (..., d) `hidden` of the distance that `update` causes."""
    update, rows = rows.tokens_first(update)
    hidden = hidden.reshape(-1, update.shape[1]).astype(update.dtype)
    update_scale = unit_scale(rows.peak(update))
    hidden_scale = unit_scale(magnitude(hidden).max())
    update = update * update_scale
    update = update - rows.mean(update)

    def one(h: Array) -> Array:
        change = precision.full(update, h * hidden_scale)
        high, low = rows.mask(change, -jnp.inf).max(), rows.mask(change, jnp.inf).min()
        return rows.devices.max(high) - rows.devices.min(low)

    # A batch of d hidden states makes logits as large as the update, and no larger.
    spreads = lax.map(one, hidden, batch_size=min(len(hidden), max(update.shape[1], 8)))
    return jnp.sqrt(jnp.mean(spreads**2)) / update_scale / hidden_scale
