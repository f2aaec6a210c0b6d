"""Projected RowNorm's step."""

import jax.numpy as jnp
from jax import Array

from hilbert_head._geometry import folding, rows
from hilbert_head._geometry.block import RowBlock
from hilbert_head._geometry.step import Fields, Needs, Result, step


@step(Needs.REDUCTIONS)
def project(
    x: Array, state: Fields, block: RowBlock, *, rate: Array, beta: float, eps: float
) -> Result:
    """-rate · centre(unit_rows(centre(x))) for a momentum `x`, with `eps` added to each length."""
    scale = folding.stored(rows.inverse_scale(block.all_max(block.largest(x))), x)
    mean = -rows.mean_row(x * -scale, block)

    def centred(factor: int) -> Array:
        # Each reader asks for its own exact multiple. The compiler would store a shared one.
        return x * (factor * scale) - factor * mean

    lengths = block.mask(rows.lengths(centred(2), block)) / 2
    # Bias correction would scale the rows and their lengths alike, so it only acts on eps.
    floor = eps * (1 - jnp.asarray(beta, x.dtype) ** state["count"]) * scale
    # Rows that are equal but for rounding take no step.
    differ = block.all_max(lengths.max()) > 4 * block.eps * block.width**0.5
    gains = folding.stored(block.mask(differ * rows.reciprocal(lengths + floor)), x)
    drift = rows.mean_row(centred(-2) * gains, block) / -2
    return -rate * (centred(1) * gains - drift), {}
