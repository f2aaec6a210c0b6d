"""Sums and maxima along one axis of a whole head, in one pass on a CPU.

XLA:CPU hands a reduction that it recognises to a library, which first stores the expression that
is reduced. That is a hidden copy of the head, and takes up to ten times as long as reading it. So
an axis is first folded to a fraction of its length, by an operation that XLA does not recognise.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LEAST_SIZE, _PLIES = 2**22, 16  # A smaller copy stays in the cache.


class Operation(NamedTuple):
    plain: Callable[..., Array]
    disguised: Callable[[Array, Array], Array]
    start: float


SUM = Operation(jnp.sum, lambda a, b: -(-a - b), 0.0)
MAX = Operation(jnp.max, lambda a, b: -lax.min(-a, -b), -np.inf)


def applies(x: Array, axis: int) -> bool:
    # The plies of a sharded axis would have to cross devices.
    alone = jax.sharding.get_abstract_mesh().size <= 1
    return alone and x.size >= LEAST_SIZE and x.shape[axis] >= _PLIES


def reduce(x: Array, axis: int, operation: Operation, *, keepdims: bool = True) -> Array:
    def plain(x: Array) -> Array:
        return operation.plain(x, axis, keepdims=keepdims)

    def folded(x: Array) -> Array:
        length, rest = divmod(x.shape[axis], _PLIES)
        plies = lax.slice_in_dim(x, 0, length * _PLIES, axis=axis)
        plies = plies.reshape(*x.shape[:axis], _PLIES, length, *x.shape[axis + 1 :])
        found = plain(
            lax.reduce(plies, np.array(operation.start, x.dtype), operation.disguised, (axis,))
        )
        if rest:
            found = operation.disguised(found, plain(lax.slice_in_dim(x, -rest, None, axis=axis)))
        return found

    return lax.platform_dependent(x, cpu=folded, default=plain) if applies(x, axis) else plain(x)


def stored(x: Array, head: Array) -> Array:
    """Makes a CPU compute `x` once. A fold of `head` would compute it again for every entry."""

    def touched(x: Array) -> Array:
        # Adds nothing, in place. Before JAX 0.11, XLA:CPU fuses across `optimization_barrier`.
        y = jnp.atleast_1d(x)
        return y.at[(np.zeros(2, "int32"),) * y.ndim].add(-0.0).reshape(x.shape)

    return lax.platform_dependent(x, cpu=touched, default=lambda x: x) if applies(head, 0) else x
