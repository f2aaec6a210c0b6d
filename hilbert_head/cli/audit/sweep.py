"""One sweep over all pairs of rows, for each row's distance to its nearest."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

import hilbert_head as hh
from hilbert_head import Pair

_TILE = 1024


class Sweep(NamedTuple):
    farthest: Pair
    closest: Pair
    nearest: np.ndarray  # Each row's distance to its nearest, to about 0.1% of the rows' spread.
    radii: np.ndarray  # Each row's distance from the mean row.
    common_share: float  # The mean row's share of the squared Frobenius norm.


@jax.jit
def _least_squares(a: Array, b: Array, same: Array) -> tuple[Array, Array]:
    """The least squared distance of each row of `a` from a row of `b`, and the other way round."""
    squares = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * jnp.matmul(a, b.T, precision="highest")
    squares = jnp.where(same & jnp.eye(len(a), len(b), dtype=bool), jnp.inf, squares)
    return squares.min(axis=1), squares.min(axis=0)


def sweep(rows: np.ndarray) -> Sweep:
    mean = rows.mean(axis=0, dtype=np.float64)
    centred = rows - mean.astype(np.float32)
    scale = float(np.abs(centred).max()) or 1.0
    centred /= scale
    radii = np.linalg.norm(centred, axis=1).astype(np.float64)
    blocks = [jnp.asarray(centred[i : i + _TILE]) for i in range(0, len(rows), _TILE)]
    least = [np.full(len(block), np.inf) for block in blocks]
    pairs = list(itertools.combinations_with_replacement(range(len(blocks)), 2))
    # The bar erases itself, which only a terminal can show. `disable=None` keeps it out of logs.
    for p, q in tqdm(pairs, "Comparing all rows", unit="tile", delay=2, leave=False, disable=None):
        for block, found in zip((p, q), _least_squares(blocks[p], blocks[q], p == q), strict=True):
            least[block] = np.minimum(least[block], found)
    near = np.maximum(np.concatenate(least), 0)

    # The sweep's rounding leaves several rows in the running. The exact search decides among them.
    doubt = 8 * (8 + rows.shape[1] ** 0.5) * np.finfo(np.float32).eps * radii.max() ** 2
    running = np.flatnonzero(near <= near.min() + doubt)
    distance, i, j = hh.closest_pair(rows[running], vocab_axis=0)

    common = len(rows) * float(mean @ mean)
    total = common + float(radii @ radii) * scale**2
    return Sweep(
        hh.farthest_pair(rows, vocab_axis=0),
        Pair(distance, running[i], running[j]),
        np.sqrt(near) * scale,
        radii * scale,
        common / total if total else 0.0,
    )
