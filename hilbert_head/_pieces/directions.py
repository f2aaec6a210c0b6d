"""Whitening the hidden axis without a d × d matrix: a gain for each column, and a few directions.

Hidden states have some large features, and most of their energy in a handful of directions. So
these two do nearly all that a full preconditioner does, for the cost of reading the gradient once.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from hilbert_head._core.numerics import reciprocal, safe_sqrt

RANK = 4
_DAMPING = 0.2  # Added to each share of the energy, in units of the mean share, 1 / d.
_MAX_GAIN = 3.5  # The most that whitening lengthens a direction that has no energy.


def column_gains(shares: Array) -> Array:
    """D, from each column's share of the energy of x. It is scaled so that x D has as much."""
    damped = len(shares) * shares + _DAMPING
    return reciprocal(safe_sqrt(damped * jnp.sum(shares / damped)))


def direction_gains(energy: Array, width: int) -> Array:
    """The gain of each direction, and last that of all the others, which share the rest evenly.

    They are scaled to keep the energy, unless that would take one beyond `_MAX_GAIN`.
    """
    others, damping = width - len(energy), _DAMPING / width
    shares = jnp.append(energy, jnp.maximum(1 - energy.sum(), 0) / max(others, 1))
    whitened = shares / (shares + damping)
    kept = whitened[:-1].sum() + others * whitened[-1]
    size = jnp.minimum(reciprocal(safe_sqrt(kept)), _MAX_GAIN * damping**0.5)
    return size * reciprocal(safe_sqrt(shares + damping))


def random_basis(like: Array) -> Array:
    """Orthonormal rows that are the same in every run, since NumPy never changes `RandomState`."""
    q, r = np.linalg.qr(np.random.RandomState(0).standard_normal(like.shape).T)
    return jnp.asarray((q * np.sign(np.diagonal(r))).T, like.dtype)


def iterated(basis: Array, product: Array) -> tuple[Array, Array]:
    """One step of subspace iteration on a matrix R whose trace is 1, from Q and Q R.

    It gives the new Q, and each of its rows' share of the energy.
    """
    # The old rows keep the new ones independent where the gradient has a low rank.
    new = _orthonormal(_orthonormal(product + _DAMPING / basis.shape[1] * basis))
    energy = jnp.maximum(jnp.sum(new * product, 1), 0)
    # Dividing by the cosine makes the first share exact if it dominates, even from a random Q.
    return new, energy.at[0].multiply(reciprocal(jnp.sum(new[0] * basis[0])))


def _orthonormal(x: Array) -> Array:
    """Modified Gram–Schmidt on the rows. Done twice, it leaves only rounding error.

    A library's QR could flip a row's sign, and would make a GPU's host wait.
    """
    places = np.arange(len(x))[:, None]
    for j in range(len(x)):
        products = jnp.sum(x[j] * x, 1, keepdims=True)
        inverse = reciprocal(products[j])
        later = x - (places > j) * products * inverse * x[j]
        x = jnp.where(places == j, x[j] * safe_sqrt(inverse), later)
    return x
