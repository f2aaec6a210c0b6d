"""A tiny stand-in for the head, through which the user's optimizer shows what it would have done.

The optimizer that `with_paced_head` wraps runs on the whole model, with a small square matrix in
the head's place. The stand-in's state is made afresh on each step and then thrown away, so nothing
is stored for it. Four entries on its diagonal each ask one question.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hilbert_head._core.leaves import Leaf, named_leaves, path_of
from hilbert_head._model.trees import is_masked, is_whole_box

# This entry has a weight of 1 and no gradient, so its update is the weight decay.
DECAY = (0, 0)
# This one has the gradient `PULSE` and no weight. It rests when the head should, and the
# optimizer's state for it shows by how much the gradient was clipped.
PACE = (1, 1)
# This one has the norm of the head's gradient, so that a global norm counts the head.
NORM = (2, 2)
# This one is NaN if the head's gradient is not finite, so that a guard against that sees it.
FAULT = (3, 3)

PULSE = 2.0**-24  # It is too small to change a norm, and its square is still a normal float32.
# No layer of a real model has these shapes. The second shows whether the size makes a difference.
SHAPES = (5, 5), (7, 7)

_RATE = re.compile(r"learning_rate|(\b|_)lr(\b|_)|step_size|scale|factor|multiplier")


def is_rate(name: str) -> bool:
    """Whether a hyperparameter of this name multiplies the update."""
    return _RATE.search(name) is not None


def matrix(
    shape: tuple[int, ...], dtype: DTypeLike, entries: Mapping[tuple[int, int], ArrayLike]
) -> Array:
    dtype = jnp.float32 if dtype == jnp.float16 else dtype  # `PULSE` would underflow.
    rows, columns = jnp.indices(shape)
    found = jnp.zeros(shape, dtype)
    for (row, column), value in entries.items():
        found = jnp.where((rows == row) & (columns == column), jnp.asarray(value, dtype), found)
    return found


def replaced(tree: Any, values: Mapping[str, Any]) -> Any:
    """`tree`, with these values at their paths."""
    return jax.tree.map_with_path(lambda keys, x: values.get(path_of(keys), x), tree)


def masked(tree: Any, paths: Collection[str]) -> Any:
    """`tree` without what is at `paths`, as `optax.masked` would leave it."""

    def is_masked_whole(keys: tuple[Any, ...], node: Any) -> bool:
        # Linen's boxes stay, and hold the mask. Any other node at such a path goes.
        wanted = path_of(keys) in paths
        return wanted and (is_whole_box(node) or not hasattr(node, "unbox"))

    return jax.tree.map_with_path(
        lambda keys, x: optax.MaskedNode() if path_of(keys) in paths else x,
        tree,
        is_leaf=is_masked_whole,
        is_leaf_takes_path=True,
    )


def owners(state: optax.OptState, params: Collection[str]) -> dict[str, tuple[str, str] | None]:
    """For each array in `state`: its parameter's path, and the path in `state` that ends in that.

    An array that belongs to no parameter, such as a count of steps, has None.
    """

    def owner(leaf: Leaf) -> tuple[str, str] | None:
        levels = leaf.path.split("/")
        for start in range(len(levels)):
            for end in range(len(levels), start, -1):
                if (path := "/".join(levels[start:end])) in params:
                    return path, "/".join(levels[:end])
        return None

    return {leaf.path: owner(leaf) for leaf in named_leaves(state)}


def filled(stored: optax.OptState, fresh: optax.OptState) -> optax.OptState:
    """The `stored` state, with the `fresh` one for the stand-ins."""
    return jax.tree.map(lambda x, y: y if is_masked(x) else x, stored, fresh, is_leaf=is_masked)


def emptied(state: optax.OptState, stored: optax.OptState) -> optax.OptState:
    """`state` without the stand-ins', in the layout of the `stored` one."""
    return jax.tree.map(lambda x, y: x if is_masked(x) else y, stored, state, is_leaf=is_masked)
