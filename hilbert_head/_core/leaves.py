"""Reading heads out of a tree: each leaf's name in any framework, its checks and its zeros."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, keystr

from hilbert_head._core import options, sharding
from hilbert_head._core.numerics import compute_dtype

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
        if self.value is None or isinstance(self.value, optax.MaskedNode):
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
    # A flattened dictionary has a tuple of levels for a key.
    levels = (x.key if isinstance(x, DictKey) and isinstance(x.key, tuple) else [x] for x in keys)
    return keystr(tuple(itertools.chain(*levels)), simple=True, separator="/")


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Leaf]:
    return [Leaf(path_of(keys), x) for keys, x in jax.tree.leaves_with_path(tree, is_leaf)]


def with_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    """`leaves` in the structure of `tree`."""
    return jax.tree.unflatten(jax.tree.structure(tree), list(leaves))


class Head(NamedTuple):
    """A leaf that has passed the checks of `Layout`."""

    value: Array
    axis: int
    vocab_size: Array | int | None

    @property
    def width(self) -> int:
        return (*self.value.shape, 1)[1 - self.axis]

    def zeros(self, dtype: np.dtype | None) -> Array:
        """V × d state. By default it has the head's type, or float32 for float16."""
        own = np.dtype("float32") if self.value.dtype == jnp.float16 else self.value.dtype
        chosen = jax.dtypes.canonicalize_dtype(own if dtype is None else dtype)
        return sharding.zeros_like(self.value, chosen)

    def zeros_per_row(self, entries: int = 1) -> Array:
        # Summing zeros that are sharded like the head gives zeros on the same devices.
        column = self.zeros(compute_dtype(self.value)).sum(1 - self.axis, keepdims=True)
        return jnp.concatenate([column] * entries, 1 - self.axis)

    def zero(self) -> Array:
        """A scalar that is on all of the head's devices."""
        return self.zeros(compute_dtype(self.value)).sum()

    def zeros_square(self) -> Array:
        return sharding.square_of(self.zero(), self.width)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The keywords that every transformation and measurement takes."""

    vocab_axis: int | None
    vocab_size: Array | int | None
    replicated: bool
    vectors: bool = False  # Whether a leaf of rank 1 is accepted, as rows of width 1.
    centres: bool = False  # Whether only the differences between rows are kept.

    def __post_init__(self) -> None:
        object.__setattr__(self, "vocab_axis", options.axis(self.vocab_axis))
        if self.vocab_size is not None:
            options.number("vocab_size", self.vocab_size, low=1, below=2**31, integer=True)
        options.flag("replicated", self.replicated)

    def head(self, leaf: Leaf) -> Head:
        vector = self.vectors and len(leaf.shape) == 1
        if (len(leaf.shape) != 2 and not vector) or 0 in leaf.shape:
            raise ValueError(
                f"A head is a non-empty matrix, but got {leaf}. Send only the head here, with "
                "optax.partition and hilbert_head.head_labels; a stack of heads needs jax.vmap, as "
                "docs/heads.md shows."
            )
        if not jnp.issubdtype(leaf.value.dtype, jnp.floating):
            raise TypeError(f"{leaf} is {leaf.value.dtype}. Cast it to a real floating-point type.")
        axis = 0 if vector else leaf.named_axis if self.vocab_axis is None else self.vocab_axis
        if axis is None:
            raise ValueError(
                f"Cannot tell which axis of {leaf} is the vocabulary. Pass vocab_axis=0 if there "
                f"are {leaf.shape[0]} tokens, or vocab_axis=1 if there are {leaf.shape[1]}."
            )
        size = self.vocab_size
        if size is not None and not isinstance(size, jax.core.Tracer) and size > leaf.shape[axis]:
            raise ValueError(
                f"vocab_size is {size}, but axis {axis} of {leaf} has only {leaf.shape[axis]} "
                "tokens. Check vocab_size and vocab_axis."
            )
        tokens = leaf.shape[axis] if size is None or isinstance(size, jax.core.Tracer) else size
        if self.centres and tokens == 1:
            raise ValueError(
                f"{leaf} has one output, so centring would make its update zero. Keep your plain "
                "optimizer for it, or one of ours that does not centre."
            )
        if isinstance(leaf.value, jax.core.Tracer) and not self.replicated:
            sharding.raise_if_split(leaf.value, leaf)
        return Head(leaf.value, axis, size)

    def heads(self, tree: optax.Params) -> list[Head]:
        return [self.head(leaf) for leaf in named_leaves(tree)]
