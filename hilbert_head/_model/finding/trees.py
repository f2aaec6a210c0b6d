"""The gaps and boxes that frameworks and Optax leave in a parameter tree."""

import sys
from typing import Any

import jax
import optax
from jax.tree_util import GetAttrKey

from hilbert_head._core.leaves import OUTPUT_AXIS, Leaf, path_of


def is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def is_whole_box(node: Any) -> bool:
    """An `nnx.Variable` or a Haliax array. Code such as Tunix's expects an array inside."""
    boxes = (("flax.nnx", "Variable"), ("haliax", "NamedArray"))
    return any(
        isinstance(node, getattr(sys.modules.get(module), name, ())) for module, name in boxes
    )


def absent_leaves(tree: Any) -> list[Leaf]:
    """The parameters that an outer partition masks, or that a filter has replaced by None."""
    nodes = jax.tree.leaves_with_path(tree, lambda node: node is None or is_masked(node))
    has_layers = any(Leaf(path_of(keys), x).name in OUTPUT_AXIS for keys, x in nodes)

    def is_absent(keys: tuple[Any, ...], leaf: Leaf) -> bool:
        # An Equinox module has None for a function too, and for a layer that it does without, as
        # in `lm_head = None`. A layer that is filtered out keeps its field `weight`.
        is_field = bool(keys) and isinstance(keys[-1], GetAttrKey) and leaf.name not in OUTPUT_AXIS
        return is_masked(leaf.value) or (leaf.value is None and not (is_field and has_layers))

    return [leaf for keys, x in nodes if is_absent(keys, leaf := Leaf(path_of(keys), x))]
