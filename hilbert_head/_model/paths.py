"""Names for the leaves of a parameter tree, the same with or without a framework's boxes."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import optax
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

# The axis that holds a layer's outputs, by the name of its matrix.
OUTPUT_AXIS = {"kernel": 1, "w": 1, "weight": 0, "embedding": 0, "embeddings": 0}


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    path: str
    value: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.value, "shape", ()))

    @property
    def name(self) -> str:
        """The path's last level. A flat key such as `lm_head.weight` has levels too."""
        return re.split(r"[/.]", self.path)[-1]

    @property
    def layer(self) -> str:
        return self.path.removesuffix(self.name)[:-1]

    @property
    def named_axis(self) -> int | None:
        return OUTPUT_AXIS.get(self.name)

    def __str__(self) -> str:
        if self.value is None or is_masked(self.value):
            return f"{self.path!r} (masked or filtered out)"
        return f"{self.path!r} {self.shape}" if self.path else f"the array of shape {self.shape}"


def path_of(keys: tuple[Any, ...]) -> str:
    # Flax boxes end a path in the attribute `value`, and Haliax's in a bare index or `array`.
    # A dictionary key of the same name is a real layer.
    last = keys[-1] if keys else None
    if isinstance(last, FlattenedIndexKey) or (
        isinstance(last, GetAttrKey) and last.name in ("value", "raw_value", "array")
    ):
        return path_of(keys[:-1])
    fields = {DictKey: "key", GetAttrKey: "name", SequenceKey: "idx", FlattenedIndexKey: "key"}
    parts = (getattr(key, fields[type(key)]) if type(key) in fields else key for key in keys)
    return "/".join("/".join(map(str, p)) if isinstance(p, tuple) else str(p) for p in parts)


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Leaf]:
    return [Leaf(path_of(keys), x) for keys, x in jax.tree.leaves_with_path(tree, is_leaf)]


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


def with_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    """`leaves` in the structure of `tree`."""
    return jax.tree.unflatten(jax.tree.structure(tree), list(leaves))
