"""Masked leaves that Tunix can read.

`optax.partition` leaves a `MaskedNode` wherever a group lacks a parameter, which under NNX is
inside a Variable. Tunix reads the `dtype` of every Variable in the state, and a `MaskedNode` has
none. Masking whole Variables would avoid that, but checkpoints with the other layout would then not
restore. So the state holds a subclass, which Orbax and Flax store just as they do a `MaskedNode`.
"""

from typing import Any

import jax
import numpy as np
import optax

from hilbert_head import _compat
from hilbert_head._transform import Transformation


class TypedMaskedNode(optax.MaskedNode):
    """A `MaskedNode` with a `dtype`. Pickles name this class."""

    dtype = np.dtype(bool)


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _masked_with(kind: type, state: Any) -> Any:
    return jax.tree.map(lambda x: kind() if _is_masked(x) else x, state, is_leaf=_is_masked)


def with_typed_masks(tx: Transformation) -> Transformation:
    """`tx`, with `TypedMaskedNode`s in its state if the parameters are NNX Variables."""

    def init(params: optax.Params) -> optax.OptState:
        boxed = any(map(_compat.is_variable, jax.tree.leaves(params, _compat.is_variable)))
        return _masked_with(TypedMaskedNode, tx.init(params)) if boxed else tx.init(params)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        if not any(type(x) is TypedMaskedNode for x in jax.tree.leaves(state, _is_masked)):
            return tx.update(updates, state, params, **extra)
        # To JAX the subclass is another kind of node, which would not match the masked gradients.
        updates, state = tx.update(updates, _masked_with(optax.MaskedNode, state), params, **extra)
        return updates, _masked_with(TypedMaskedNode, state)

    return Transformation(init, update)
