"""A conditional that stays one under `jax.vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def when(due: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` if `due`, and else `otherwise`.

    Under `vmap`, `lax.cond` with a batched condition runs both branches on every call. This runs
    `compute` only if some member of the batch is due.

    Keep loops out of `compute`. XLA cannot capture a conditional with a loop inside in a CUDA
    graph, so the host would wait for the GPU to evaluate `due` on every step.
    """

    def if_due() -> Any:
        return jax.tree.map(lambda new, old: jnp.where(due, new, old), compute(), otherwise)

    return lax.cond(_any_in_batch(due), if_due, lambda: otherwise)


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: Array) -> Array:
    return flag


@_any_in_batch.def_vmap
def _over_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_in_batch(flags.any()), False
