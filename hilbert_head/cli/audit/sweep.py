"""One sweep over all pairs of rows, for each row's nearest and farthest distance."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

import hilbert_head as hh
from hilbert_head import Pair
from hilbert_head._geometry import ascent
from hilbert_head._geometry.tiles import tiles
from hilbert_head._margins import norm_error

_TILE = 1024


class Sweep(NamedTuple):
    farthest: Pair
    closest: Pair
    nearest: np.ndarray  # Each row's distance to its nearest, to about 0.1% of the rows' spread.
    radii: np.ndarray  # Each row's distance from the mean row.
    common_share: float  # The mean row's share of the squared Frobenius norm.


@jax.jit
def _extremes(a: Array, a_tokens: Array, b: Array, b_tokens: Array) -> tuple[Array, Array]:
    """The largest -d² and d², for each row of `a` and then of `b`."""
    squared, real = ascent.squared_distances(a, a_tokens, b, b_tokens)
    scores = jnp.where(real, jnp.stack([-squared, squared]), -jnp.inf)
    return scores.max(axis=2), scores.max(axis=1)


def sweep(rows: np.ndarray) -> Sweep:
    mean = rows.mean(axis=0, dtype=np.float64)
    centred = rows - mean.astype(np.float32)
    scale = float(np.abs(centred).max()) or 1.0
    centred /= scale
    radii = np.linalg.norm(centred, axis=1).astype(np.float64)
    size = min(_TILE, len(rows))
    blocks = list(
        zip(tiles(jnp.asarray(centred), size), tiles(jnp.arange(len(rows)), size, -1), strict=True)
    )
    best = np.full((len(blocks), 2, size), -np.inf)
    pairs = list(itertools.combinations_with_replacement(range(len(blocks)), 2))
    # The bar erases itself, which only a terminal can show. `disable=None` keeps it out of logs.
    for p, q in tqdm(pairs, "Comparing all rows", unit="tile", delay=2, leave=False, disable=None):
        for block, found in zip((p, q), _extremes(*blocks[p], *blocks[q]), strict=True):
            best[block] = np.maximum(best[block], found)
    near, far = best.swapaxes(0, 1).reshape(2, -1)[:, : len(rows)]

    # The sweep's rounding leaves several rows in the running. The exact search decides among them.
    doubt = 8 * norm_error(rows.shape[1], centred.dtype) * radii.max() ** 2

    def decide(scores: np.ndarray, search: Callable[..., Pair]) -> Pair:
        running = np.flatnonzero(scores >= scores.max() - doubt)
        distance, i, j = search(rows[running], vocab_axis=0)
        return Pair(distance, running[i], running[j])

    common = len(rows) * float(mean @ mean)
    total = common + float(radii @ radii) * scale**2
    return Sweep(
        decide(far, hh.farthest_pair),
        decide(near, hh.closest_pair),
        np.sqrt(-near) * scale,
        radii * scale,
        common / total if total else 0.0,
    )
