"""How a head and its state lie on a mesh. No other file reads one.

`by_token` gives each device whole rows of a head that is sharded in any way.
Elementwise arithmetic and reductions need none of this, because the compiler partitions them well.
Matrix products and indexing do need it: left to itself, the compiler gathers the head for them.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from hilbert_head._core.rows import Devices, Rows
from hilbert_head._state import LIKE_PARAMS


class Split(enum.Enum):
    """What an argument or a result of `by_token` is, and so how it is split over the devices."""

    HEAD = enum.auto()  # Shaped like the head. Each device gets some whole rows, as (n, d).
    PER_ROW = enum.auto()  # One number for each row. Each device gets its own rows', as (n, 1).
    SQUARE = enum.auto()  # A d × d matrix, whose rows are split over `rows.square_devices`.
    NONE = enum.auto()  # Any tree of arrays that is the same on every device.


_TALL = (Split.HEAD, Split.PER_ROW)
_reshard = getattr(jax, "reshard", None) or jax.sharding.reshard  # It moved in JAX 0.8.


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


def raise_if_split(x: Array, name: object) -> None:
    """Raises if `x` may be one device's part of a head, inside `shard_map` or `pmap`."""
    manual = axes_of(mesh_of(x), AxisType.Manual)
    if manual and _varying_axes(lax.axis_index(manual)):  # This shard_map tracks them.
        manual = tuple(_varying_axes(x) & set(manual))
    if not (manual := manual + _old_pmap_axes()):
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
        square = _reshard(square, NamedSharding(mesh, square_spec(mesh, width)))
    if auto := tuple(a for a in square_axes_of(mesh, width) if a in mesh.auto_axes):
        square = lax.with_sharding_constraint(square, NamedSharding(mesh, P(auto)))
    return square


def _varying_axes(x: Array) -> frozenset[str]:
    """The manual axes along which `shard_map` knows that `x` may differ."""
    kind = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def _old_pmap_axes() -> tuple[Any, ...]:
    """Before JAX 0.8, `pmap` makes no mesh. Its axes then look like those of a named `vmap`."""
    if getattr(jax.config, "jax_pmap_shmap_merge", True):
        return ()
    core: Any = jax.core  # Newer versions lack this function, and mypy may be reading one of them.
    names = core.unsafe_get_axis_names_DO_NOT_USE()
    meshed = jax.sharding.get_abstract_mesh().axis_names
    return tuple(name for name in names if name not in meshed and jax.lax.axis_size(name) > 1)


def on_auto_axes(
    run: Callable[..., Any], head: Array, out_specs: Callable[[AbstractMesh, P], Any], *inputs: Any
) -> Any:
    """`run(spec, *inputs)`, which needs no annotations, as Explicit axes are left to the compiler.

    `spec` is the sharding of `head`, or None if unknown. `out_specs` gives the results' from it.
    """
    mesh, spec = mesh_of(head), jax.typeof(head).sharding.spec
    if mesh.empty:
        return run(None, *inputs)
    fn = functools.partial(run, None if axes_of(mesh, AxisType.Auto) else spec)
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            out = out_specs(mesh, spec)
            return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=out)(*inputs)
        return fn(*inputs)


def resized(grow: Callable[[Array, Array], Array], old: Array, new: Array) -> Array:
    """`grow(old, new)`. On Explicit axes, only the compiler can reconcile their two sizes."""
    if not jax.typeof(new).sharding.mesh.explicit_axes:
        return jax.jit(grow)(old, new)
    with jax.set_mesh(new.sharding.mesh):  # type: ignore[attr-defined]
        return jax.jit(jax.sharding.auto_axes(grow, out_sharding=new.sharding))(old, new)


def state_specs(state: Any, height: int, axis: int, mesh: AbstractMesh, spec: P) -> Any:
    """How each array of one head's state is sharded, if the head has this `spec`.

    A small array that is on the mesh stays as it is. On Explicit axes its sharding is part of its
    type, which must not change inside a conditional such as `optax.apply_if_finite`'s.
    """

    def of(path: Any, x: Array) -> P:
        if path[0].name in LIKE_PARAMS:
            return spec
        if x.ndim == 0:
            return P()
        if not (own := jax.typeof(x).sharding).mesh.empty:
            return own.spec
        if x.ndim == 2 and x.shape[0] == x.shape[1] > 1:
            return square_spec(mesh, len(x))
        if x.ndim == 2 and x.shape[axis] == height:
            return P(None, spec[1]) if axis else P(spec[0], None)
        return P()

    return jax.tree.map_with_path(of, state)


def by_token(
    fn: Callable[..., tuple], rows: Rows, takes: Sequence[Split], returns: Sequence[Split]
) -> Callable[..., tuple]:
    """Wraps `fn(*arrays, rows, **options)` so that each device runs it on its own tokens.

    `takes` and `returns` describe the arrays, as `in_specs` and `out_specs` do for `shard_map`. The
    first array is the head, and every device gets the same `options`. The results are sharded like
    the arguments again. On one device, `fn` is simply called.
    """
    if not axes_of(jax.sharding.get_abstract_mesh(), AxisType.Auto):
        return lambda *arrays, **options: fn(*arrays, rows, **options)
    sharded = _in_unknown_layout if rows.spec is None else _in_known_layout

    def tokens_first(arrays: Sequence[Any], splits: Sequence[Split]) -> tuple:
        pairs = zip(arrays, splits, strict=True)
        return tuple(x.T if rows.axis and split in _TALL else x for x, split in pairs)

    def call(*arrays: Any, **options: Any) -> tuple:
        def on_one_device(*args: Any) -> tuple:
            *arrays, (traced, count), rows = args
            return fn(*arrays, dataclasses.replace(rows, count=count), **options | traced)

        # `shard_map` needs to be handed every array, since a closure keeps its outer mesh.
        shared = {k: v for k, v in options.items() if _is_traced(v)}, rows.count
        inputs = *tokens_first(arrays, takes), shared
        results = sharded(on_one_device, rows, [*takes, Split.NONE], returns, inputs)
        return tokens_first(results, returns)

    return call


def _is_traced(option: Any) -> bool:
    return any(isinstance(x, Array) for x in jax.tree.leaves(option))


def map_by_token(fn: Callable[..., Array], x: Array, rows: Rows, **options: Any) -> Array:
    """`by_token` for a `fn(x, rows, **options)` whose result is shaped like `x`."""
    return _single(fn, Split.HEAD, rows)(x, **options)[0]


def measure_by_token(fn: Callable[..., Any], x: Array, rows: Rows, **options: Any) -> Any:
    """`by_token` for a `fn(x, rows, **options)` that gives every device the same result."""
    return _single(fn, Split.NONE, rows)(x, **options)[0]


def _single(fn: Callable[..., Any], result: Split, rows: Rows) -> Callable[..., tuple]:
    return by_token(lambda *args, **options: (fn(*args, **options),), rows, [Split.HEAD], [result])


def _shard(rows: Rows, index: Array, axes: tuple[str, ...]) -> Rows:
    """One device's rows. Some of them may be padding that was added to make the shards equal."""
    ordered = tuple(a for a in jax.sharding.get_abstract_mesh().axis_names if a in axes)
    devices = Devices(axes, ordered)
    return dataclasses.replace(rows, axis=0, index=index, padded=True, devices=devices)


def _shard_map(
    local: Callable[..., tuple],
    rows: Rows,
    takes: Sequence[Split],
    returns: Sequence[Split],
    head: P,
    per_row: P,
) -> Callable[..., tuple]:
    mesh = jax.sharding.get_abstract_mesh()
    square_axes = square_axes_of(mesh, rows.width)
    specs = dict(zip(Split, (head, per_row, P(square_axes or None), P()), strict=True))
    return jax.shard_map(
        functools.partial(local, dataclasses.replace(rows, square_devices=Devices(square_axes))),
        in_specs=tuple(specs[split] for split in takes),
        out_specs=tuple(specs[split] for split in returns),
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )


def _in_known_layout(
    fn: Callable[..., tuple],
    rows: Rows,
    takes: Sequence[Split],
    returns: Sequence[Split],
    arrays: tuple,
) -> tuple:
    """On Explicit axes, one all-to-all turns a split of the hidden axis into a split of tokens."""
    assert rows.spec is not None
    spec = rows.spec[rows.axis], rows.spec[1 - rows.axis]
    token_axes, hidden_axes = (() if a is None else (a,) if isinstance(a, str) else a for a in spec)

    def local(rows: Rows, *arrays: Any) -> tuple:
        hidden, held = Devices(hidden_axes), len(arrays[0])
        size = -(-held // hidden.size)
        first = hidden.rank() * size

        def spread(x: Any, split: Split) -> Any:
            if split not in _TALL or not hidden_axes:
                return x
            x = jnp.pad(x, ((0, size * hidden.size - held), (0, 0)))
            if split is Split.PER_ROW:
                return lax.dynamic_slice_in_dim(x, first, size)
            return lax.all_to_all(x, hidden_axes, 0, 1, tiled=True)

        def collect(x: Any, split: Split) -> Any:
            if split not in _TALL or not hidden_axes:
                return x
            if split is Split.PER_ROW:
                return hidden.gather(x)[:held]
            return lax.all_to_all(x, hidden_axes, 1, 0, tiled=True)[:held]

        place = first + jnp.arange(size, dtype=jnp.int32)
        index = jnp.where(place < held, Devices(token_axes).rank() * held + place, rows.height)
        results = fn(*map(spread, arrays, takes), _shard(rows, index, token_axes + hidden_axes))
        return tuple(map(collect, results, returns))

    return _shard_map(local, rows, takes, returns, P(*spec), P(spec[0], None))(*arrays)


def _in_unknown_layout(
    fn: Callable[..., tuple],
    rows: Rows,
    takes: Sequence[Split],
    returns: Sequence[Split],
    arrays: tuple,
) -> tuple:
    """On Auto axes the layout is unknown while tracing, so the compiler moves the rows.

    Token t goes to device t % devices. A contiguous split would propagate to the caller's arrays
    and override their sharding, but an interleaved one cannot pass through the reshape.

    The compiler uses an all-to-all only where a mesh axis moves from a dimension of its own to
    another, and otherwise gathers the array. So both axes of the head are reshaped into one
    dimension for each mesh axis that may be splitting them.
    """
    mesh = jax.sharding.get_abstract_mesh()
    axes = axes_of(mesh, AxisType.Auto)
    sizes = [mesh.shape[name] for name in axes]
    devices = math.prod(sizes)
    # The number of rows on a device must stay divisible by the number of shards that the tokens may
    # already have. It must also be at least two, or the split would be contiguous after all.
    spare = -rows.height % (max(math.gcd(rows.height, devices), 2) * devices)
    held = (rows.height + spare) // devices

    def factors(size: int) -> list[int]:
        found: list[int] = []
        for axis_size in sizes[:-1]:
            found.append(math.gcd(size // math.prod(found), axis_size))
        return [*found, size // math.prod(found)]

    def spread(x: Any, split: Split) -> Any:
        if split not in _TALL:
            return x
        padded = jnp.pad(x, ((0, spare), (0, 0)))
        return padded.reshape(*factors(held), *sizes, *factors(x.shape[1]))

    def collect(x: Any, split: Split) -> Any:
        if split not in _TALL:
            return x
        whole = x.reshape(held * devices, -1)[: rows.height]
        return sharded_like(whole, arrays[takes.index(split)])

    def local(rows: Rows, *arrays: Any) -> tuple:
        def as_matrix(x: Any, split: Split) -> Any:
            return x.reshape(held, -1) if split in _TALL else x

        def as_shard(x: Any, split: Split) -> Any:
            ones = [1] * len(axes)
            return x.reshape(*factors(held), *ones, *factors(x.shape[1])) if split in _TALL else x

        index = jnp.arange(held, dtype=jnp.int32) * devices + lax.axis_index(axes)
        results = fn(*map(as_matrix, arrays, takes), _shard(rows, index, axes))
        return tuple(map(as_shard, results, returns))

    spec = P(*[None] * len(axes), *axes)
    mapped = _shard_map(local, rows, takes, returns, spec, spec)
    return tuple(map(collect, mapped(*map(spread, arrays, takes)), returns))
