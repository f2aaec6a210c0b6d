"""One unit vector for each token, with no two of them nearly parallel.

Among V random directions the closest two have a cosine near sqrt(4 ln V / d). Chirps do better. For
a prime p, give each token its own polynomial f of degree m, and the p complex coordinates
exp(2πi f(k) / p). By Weil's bound on character sums, no cosine then exceeds (m - 1) / sqrt(p).
Quarter turns of a chirp are orthogonal or opposite to it, so there are 4 pᵐ directions in all.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from hilbert_head._core.numerics import norms, reciprocal


def _largest_prime(limit: int) -> int:
    primes = (n for n in range(limit, 1, -1) if all(n % k for k in range(2, math.isqrt(n) + 1)))
    return next(primes, 0)


def make(key: Array, height: int, width: int, dtype: DTypeLike) -> Callable[[Array], Array]:
    """A map from (n,) tokens to (n, width) unit vectors. Over `key`, each has mean zero."""
    p = _largest_prime(min(width // 2, 2**14))
    if p < 5 or height > 4 * p**3:  # Too few columns for a code: draw at random.
        draw = jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(key, i), (width,), dtype))
        return lambda tokens: (x := draw(tokens)) * reciprocal(norms(x))[:, None]

    # A chirp is the product of a linear and a higher-order one, so two small tables hold them all.
    k = jnp.arange(p, dtype=jnp.int32)
    linear = (k[:, None] * k % p).astype(dtype) / p
    high = jnp.arange(-(-height // p), dtype=jnp.int32)[:, None]
    square = k * k % p
    rest = ((high // 4 % p * square + high // (4 * p) * (square * k % p)) % p).astype(dtype) / p
    rest += (high % 4).astype(dtype) / 4 + jax.random.uniform(key, (p,), dtype)

    def table(turns: Array, imaginary_offset: float) -> tuple[Array, Array]:
        angle = 2 * jnp.pi * jnp.concatenate([turns, turns + imaginary_offset], axis=1)
        spare = ((0, 0), (0, width - 2 * p))
        return jnp.pad(jnp.cos(angle), spare), jnp.pad(jnp.sin(angle), spare)

    (cos_a, sin_a), (cos_b, sin_b) = table(linear, 0), table(rest, -0.25)

    def chirps(tokens: Array) -> Array:
        b, a = jnp.divmod(tokens, p)
        return (cos_a[a] * cos_b[b] - sin_a[a] * sin_b[b]) / math.sqrt(p)

    return chirps
