"""What an array's mesh allows, and state that is sharded to match."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from hilbert_head import _compat


def mesh_of(x: Array) -> AbstractMesh:
    context = jax.sharding.get_abstract_mesh()
    return jax.typeof(x).sharding.mesh if context.empty else context


def axes_of(mesh: AbstractMesh, *kinds: AxisType) -> tuple[str, ...]:
    """The axes of these kinds that have more than one device."""
    named = zip(mesh.axis_names, mesh.axis_types or (), strict=True)
    return tuple(name for name, kind in named if kind in kinds and mesh.shape[name] > 1)


def square_axes_of(mesh: AbstractMesh, width: int) -> tuple[str, ...]:
    """As many axes as divide the rows of a d × d matrix evenly."""
    chosen: tuple[str, ...] = ()
    for name in axes_of(mesh, AxisType.Auto, AxisType.Explicit):
        if width % mesh.shape[name] == 0:
            chosen, width = (*chosen, name), width // mesh.shape[name]
    return chosen


def square_spec(mesh: AbstractMesh, width: int) -> P:
    """The part of a d × d matrix's sharding that shows in its type."""
    return P(tuple(a for a in square_axes_of(mesh, width) if a in mesh.explicit_axes) or None, None)


def raise_if_split(x: Array, name: str) -> None:
    """Raises if `x` may be one device's part of a head, inside `shard_map` or `pmap`."""
    manual = axes_of(mesh_of(x), AxisType.Manual)
    if manual and _compat.varying_axes(lax.axis_index(manual)):  # This shard_map tracks them.
        manual = tuple(_compat.varying_axes(x) & set(manual))
    if not (manual := manual + _compat.old_pmap_axes()):
        return
    raise ValueError(
        f"{name} may differ between devices along the manual axes {manual}, and a result for each "
        "shard would be wrong. Make this call outside shard_map or pmap, under jax.jit, where any "
        "sharding works. If every device holds the whole head and the same averaged gradient, "
        "pass replicated=True."
    )


def sharded_like(x: Array, model: Array) -> Array:
    """`x`, sharded like `model`. Under `jit`, a sharding only propagates through a use."""
    # The barrier keeps the compiler from seeing that `model` is never chosen, and dropping the use.
    return jnp.where(lax.optimization_barrier(False), model.astype(x.dtype), x)


def zeros_like(x: Array, dtype: DTypeLike) -> Array:
    """Zeros that are sharded like `x`."""
    if not isinstance(x, jax.core.Tracer):
        return jnp.zeros_like(x, dtype)
    if jax.typeof(x).memory_space != jax.memory.Space.Device:
        x = jax.device_put(x, jax.memory.Space.Device)
    return sharded_like(jnp.zeros_like(x, dtype), x)


@functools.partial(jax.jit, static_argnums=1)
def square_of(value: Array, width: int) -> Array:
    """A d × d matrix of `value`, split by rows over the mesh that `value` is on."""
    mesh, square = mesh_of(value), jnp.broadcast_to(value, (width, width))
    if mesh.explicit_axes:
        square = _compat.reshard(square, NamedSharding(mesh, square_spec(mesh, width)))
    if auto := tuple(a for a in square_axes_of(mesh, width) if a in mesh.auto_axes):
        square = lax.with_sharding_constraint(square, NamedSharding(mesh, P(auto)))
    return square
