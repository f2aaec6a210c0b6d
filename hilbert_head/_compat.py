"""Every difference between the versions of JAX that the library supports."""

from typing import Any

import jax
from jax import Array

reshard = getattr(jax, "reshard", None) or jax.sharding.reshard


def varying_axes(x: Array) -> frozenset[str]:
    """The manual axes along which `shard_map` knows that `x` may differ."""
    kind = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def old_pmap_axes() -> tuple[Any, ...]:
    """Before JAX 0.8, `pmap` makes no mesh. Its axes then look like those of a named `vmap`."""
    if getattr(jax.config, "jax_pmap_shmap_merge", True):
        return ()
    core: Any = jax.core  # Newer versions lack this function, and mypy may be reading one of them.
    names = core.unsafe_get_axis_names_DO_NOT_USE()
    meshed = jax.sharding.get_abstract_mesh().axis_names
    return tuple(name for name in names if name not in meshed and jax.lax.axis_size(name) > 1)
