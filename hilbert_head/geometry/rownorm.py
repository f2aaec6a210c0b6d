"""Projected RowNorm's step. It is bound by memory traffic, so it works on the head as stored."""

import jax.numpy as jnp
from jax import Array

from hilbert_head.geometry import rows
from hilbert_head.geometry.share import Share


def step(x: Array, share: Share, *, rate: Array, eps: Array, roundoff: float) -> Array:
    """-rate · centre(unit_rows(centre(x))), with `eps` added to each length."""
    scale = rows.inverse_scale(rows.peak(x, share))
    width, tokens = x.shape[1], int(share.transposed)

    def centred(x: Array) -> Array:
        x -= x.sum(tokens, keepdims=True) / share.count
        return share.stored(share.mask(share.stored(x)))

    x = centred(share.stored(x) * scale)
    if share.transposed:  # XLA:CPU is slow to sum down long rows, but quick to multiply.
        lengths = jnp.sqrt(rows.matmul(jnp.ones((1, width), x.dtype), x * x))
    else:
        lengths = rows.norms(x)[:, None]
    # Rows that are equal but for rounding take no step.
    differ = lengths.max() > 4 * roundoff * width**0.5
    return share.stored(-rate * centred(x * (differ * rows.reciprocal(lengths + eps * scale))))
