"""Optimizer state. Its classes, fields, shapes and dtypes are a stored format (docs/state.md)."""

from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from hilbert_head._leaf import Head, compute_dtype


class RowRmsState(NamedTuple):
    count: Array  # type: ignore[assignment]
    row_rms: Any


class SeparateRowsState(NamedTuple):
    count: Array  # type: ignore[assignment]


class HilbertState(NamedTuple):
    count: Array  # type: ignore[assignment]
    momentum: Any
    row_rms: Any


class RowNormState(NamedTuple):
    count: Array  # type: ignore[assignment]
    momentum: Any


def zero_count() -> Array:
    return jnp.zeros((), jnp.int32)


def _zeros_like(x: Any, dtype: Any) -> Array:
    zeros = jnp.zeros_like(x, dtype)
    # Under jit, only a use of `x` makes the compiler shard the zeros like it.
    return jnp.where(False, x.astype(dtype), zeros) if isinstance(x, jax.core.Tracer) else zeros


def zero_momentum(params: Any, dtype: Any) -> Any:
    def zeros(x: Any) -> Array:
        default = jnp.float32 if x.dtype == jnp.float16 else x.dtype
        return _zeros_like(x, jax.dtypes.canonicalize_dtype(default) if dtype is None else dtype)

    return jax.tree.map(zeros, params)


def zero_row_rms(heads: list[Head]) -> Any:
    """A plain tuple, since a box would give these vectors the matrix's sharding.

    With no heads it is one leaf, which tells `optax.tree_map_params` that it is not a parameter.
    """
    if not heads:
        return jnp.zeros((), jnp.float32)
    zeros = (_zeros_like(head.leaf.value, compute_dtype(head.leaf.value)) for head in heads)
    return tuple(x.sum(1 - h.axis, keepdims=True) for x, h in zip(zeros, heads, strict=True))


def _refuse(problem: str) -> NoReturn:
    raise ValueError(
        f"{problem} The state seems to come from another optimizer, vocab_axis or model. Restore "
        "the checkpoint with the optimizer that wrote it, then make the head's state afresh with "
        "init (docs/state.md shows how)."
    )


def check(state: Any, kind: type, heads: list[Head]) -> None:
    """Raises unless `state` is a `kind` that belongs to `heads`."""
    if not isinstance(state, kind):
        _refuse(f"Expected a {kind.__name__}, but got a {type(state).__name__}.")
    fields = state._asdict()  # type: ignore[attr-defined]
    wanted: dict[str, list[Any]] = {
        "momentum": [head.leaf.shape for head in heads],
        "row_rms": [head.row_shape for head in heads] if heads else [()],
    }
    for field, value in fields.items():
        shapes = [getattr(x, "shape", None) for x in jax.tree.leaves(value)]
        if field in wanted and shapes != wanted[field]:
            _refuse(f"The state's {field} has shapes {shapes}, but should have {wanted[field]}.")
        if field not in wanted and not shapes:
            _refuse(f"The state's {field} is missing.")
