"""`by_token`, which gives each device whole rows of a head that is sharded in any way.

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
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from hilbert_head._devices import Devices
from hilbert_head._mesh import axes_of, sharded_like, square_axes_of
from hilbert_head._rows import Rows


class Split(enum.Enum):
    """What an argument or a result of `by_token` is, and so how it is split over the devices."""

    HEAD = enum.auto()  # Shaped like the head. Each device gets some whole rows, as (n, d).
    PER_ROW = enum.auto()  # One number for each row. Each device gets its own rows', as (n, 1).
    SQUARE = enum.auto()  # A d × d matrix, whose rows are split over `rows.square_devices`.
    NONE = enum.auto()  # Any tree of arrays that is the same on every device.


_TALL = (Split.HEAD, Split.PER_ROW)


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
        shared = {k: v for k, v in options.items() if isinstance(v, Array)}, rows.count
        inputs = *tokens_first(arrays, takes), shared
        results = sharded(on_one_device, rows, [*takes, Split.NONE], returns, inputs)
        return tokens_first(results, returns)

    return call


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
    return dataclasses.replace(rows, axis=0, index=index, padded=True, devices=Devices(axes))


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
