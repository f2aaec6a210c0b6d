"""Every difference between the versions of JAX and the frameworks that the library supports."""

import sys
import traceback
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


def is_opaque_box(node: Any) -> bool:
    """A box that fails with a masked value inside: Haliax's, and NNX's before Flax 0.12."""
    if isinstance(node, getattr(sys.modules.get("haliax"), "NamedArray", ())):
        return True
    return is_variable(node) and sys.modules["flax"].__version__.startswith(("0.10.", "0.11."))


def is_variable(node: Any) -> bool:
    """Whether this is an `nnx.Variable`. It does not import Flax."""
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def called_by_tunix() -> bool:
    """Whether one of Tunix's trainers is building or running the optimizer.

    Tunix reads the dtype and the sharding of every Variable in the state, so it fails on one that
    holds a `MaskedNode`. Elsewhere such Variables must stay, since checkpoints have a key for each.
    Nothing in the parameters tells the two apart, and other programs import Tunix without training
    with it, so this looks at the callers.
    """
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(str(name).startswith("tunix.") for name in modules)
