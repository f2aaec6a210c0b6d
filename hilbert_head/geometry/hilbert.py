"""The Hilbert distance between softmax distributions."""

import jax.numpy as jnp
from jax import Array, lax

from hilbert_head.geometry import rows
from hilbert_head.geometry.share import Share


def distance(logits_a: Array, logits_b: Array) -> Array:
    """The range of the difference over the last axis, without tokens that both sides mask."""
    kept = ~(jnp.isneginf(logits_a) & jnp.isneginf(logits_b))
    change = logits_a - logits_b
    spread = jnp.where(kept, change, -jnp.inf).max(-1) - jnp.where(kept, change, jnp.inf).min(-1)
    return jnp.where((kept & jnp.isnan(change)).any(-1), jnp.nan, spread)


def rms(update: Array, share: Share, hidden: Array) -> Array:
    """The RMS over the (..., d) `hidden` of the distance that `update` causes."""
    hidden = hidden.reshape(-1, update.shape[1]).astype(update.dtype)
    update_scale = rows.inverse_scale(rows.peak(update, share))
    hidden_scale = rows.inverse_scale(rows.magnitude(hidden).max())
    update = update * update_scale
    update = update - rows.mean_row(update, share)

    def one(h: Array) -> Array:
        change = rows.matmul(update, h * hidden_scale)
        high, low = share.mask(change, -jnp.inf).max(), share.mask(change, jnp.inf).min()
        return share.max(high) - share.min(low)

    # A batch of d hidden states makes logits as large as the update, and no larger.
    spreads = lax.map(one, hidden, batch_size=min(len(hidden), max(update.shape[1], 8)))
    return jnp.sqrt(jnp.mean(spreads**2)) / update_scale / hidden_scale
