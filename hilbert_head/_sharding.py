"""Runs a function of whole rows on a matrix that is sharded in any way.

Newton–Schulz, separation and the pair search need whole rows, so the matrix is dealt out by rows,
worked on inside one `shard_map`, and dealt back. Functions made of elementwise operations and
reductions stay where the matrix is, and the compiler partitions them.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

from hilbert_head.geometry.share import Share

Matrices = tuple[Array, ...]
# (matrices with one row a token, share, replicated inputs) -> (matrices, replicated outputs).
# Each output matrix has the shape of the input matrix in its position.
RowFunction = Callable[[Matrices, Share, Any], tuple[Matrices, Any]]

# On Auto axes the layout is unknown while tracing, and for some layouts the compiler reshards
# through a full copy. Dealing the rows in this many chunks keeps that copy to one chunk.
_CHUNKS = 4


def mesh_of(x: Array) -> AbstractMesh:
    context = jax.sharding.get_abstract_mesh()
    return jax.typeof(x).sharding.mesh if context.empty else context


def _axes(mesh: AbstractMesh, kind: AxisType) -> tuple[str, ...]:
    named = zip(mesh.axis_names, mesh.axis_types, strict=True)
    return tuple(name for name, its_kind in named if its_kind == kind and mesh.shape[name] > 1)


def refuse_if_split(x: Array, name: str, *, replicated: bool) -> None:
    """Raises if `x` may be one device's part of a head, inside `shard_map` or `pmap`."""
    manual = _axes(mesh_of(x), AxisType.Manual)
    if not manual or replicated:
        return
    tracked = jax.typeof(lax.axis_index(manual)).manual_axis_type.varying
    if tracked and not jax.typeof(x).manual_axis_type.varying & set(manual):
        return
    raise ValueError(
        f"{name} may differ between devices along the manual axes {manual}, and a result for each "
        "shard would be wrong. Make this call outside shard_map or pmap, under jax.jit, where any "
        "sharding works. If every device holds the whole head and the same averaged gradient, "
        "pass replicated=True."
    )


def _on_explicit_axes(
    fn: RowFunction, matrices: Matrices, extra: Any, limit: Array | int, outputs: int
) -> tuple[Matrices, Any]:
    """The layout is known: one all-to-all trades columns for rows."""
    mesh, spec = mesh_of(matrices[0]), jax.typeof(matrices[0]).sharding.spec
    down, across = (() if a is None else (a,) if isinstance(a, str) else a for a in spec)
    parts = math.prod(mesh.shape[name] for name in across)
    height, width = matrices[0].shape
    specs = tuple(spec if x.shape[1] == width else P(spec[0], None) for x in matrices)

    def local(blocks: Matrices, extra: Any, limit: Array) -> tuple[Matrices, Any]:
        held = len(blocks[0])
        size = -(-held // parts)
        first = lax.axis_index(across) * size if across else 0

        def deal(x: Array, spec: P) -> Array:
            x = jnp.pad(x, ((0, size * parts - held), (0, 0)))
            if spec[1] is None:
                return lax.dynamic_slice_in_dim(x, first, size)
            return lax.all_to_all(x, across, 0, 1, tiled=True)

        def collect(x: Array, spec: P) -> Array:
            if spec[1] is not None:
                return lax.all_to_all(x, across, 1, 0, tiled=True)[:held]
            return lax.all_gather(x, across, tiled=True)[:held] if across else x

        place = first + jnp.arange(size, dtype=jnp.int32)
        index = place + (lax.axis_index(down) * held if down else 0)
        index = jnp.where(place < held, index, height)
        share = Share(index, index < limit, limit, height, down + across)
        out, rest = fn(tuple(map(deal, blocks, specs)), share, extra)
        return tuple(map(collect, out, specs)), rest

    return jax.shard_map(
        local,
        in_specs=(specs, P(), P()),
        out_specs=(specs[:outputs], P()),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(jax.reshard(matrices, specs), jax.reshard(extra, P()), jnp.asarray(limit))


def _on_auto_axes(
    fn: RowFunction, matrices: Matrices, extra: Any, limit: Array | int
) -> tuple[Matrices, Any]:
    """The layout is unknown: rows are interleaved over every axis, and the compiler moves them.

    The devices index minor digits of the row number, a sharding that cannot propagate through the
    reshape. So the results take their sharding from the inputs alone.
    """
    mesh = mesh_of(matrices[0])
    axes = _axes(mesh, AxisType.Auto)
    sizes = [mesh.shape[name] for name in axes]
    devices, height = math.prod(sizes), len(matrices[0])
    # The major digit must stay divisible by the number of shards that the rows may already have.
    major = math.gcd(height, devices)
    while major > 1 and major * devices * _CHUNKS > height:
        major //= next(k for k in range(2, major + 1) if major % k == 0)
    # With a major digit of 1, the minor ones would propagate.
    spare = -height % (max(major, 2) * devices * _CHUNKS)
    spec = P(None, None, *axes)

    def chunked(x: Array) -> Array:
        return jnp.pad(x, ((0, spare), (0, 0))).reshape(-1, _CHUNKS, x.shape[1])

    def deal(x: Array) -> Array:
        def chunk(c: Array) -> Array:
            part = lax.dynamic_index_in_dim(x, c, 1, keepdims=False)
            return lax.with_sharding_constraint(
                part.reshape(-1, *sizes, x.shape[2]), P(None, *axes)
            )

        return lax.map(chunk, jnp.arange(_CHUNKS))

    def collect(dealt: Array, like: Array) -> Array:
        def put(c: Array, x: Array) -> Array:
            return lax.dynamic_update_index_in_dim(x, dealt[c].reshape(len(x), -1), c, 1)

        return lax.fori_loop(0, _CHUNKS, put, like).reshape(height + spare, -1)[:height]

    def local(blocks: Matrices, extra: Any, limit: Array) -> tuple[Matrices, Any]:
        shape = blocks[0].shape[:-1]
        major_digit = jnp.arange(shape[1], dtype=jnp.int32) * devices + lax.axis_index(axes)
        index = (major_digit * _CHUNKS + jnp.arange(_CHUNKS, dtype=jnp.int32)[:, None]).ravel()
        share = Share(index, index < limit, limit, height, axes)
        out, rest = fn(tuple(x.reshape(len(index), -1) for x in blocks), share, extra)
        return tuple(x.reshape(*shape, -1) for x in out), rest

    inputs = tuple(map(chunked, matrices))
    out, rest = jax.shard_map(
        local,
        in_specs=(spec, P(), P()),
        out_specs=(spec, P()),
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )(tuple(map(deal, inputs)), extra, jnp.asarray(limit))
    return tuple(map(collect, out, inputs)), rest


def run(
    fn: RowFunction,
    matrices: Matrices,
    extra: Any,
    vocab_size: Array | int | None,
    *,
    outputs: int,
    whole_rows: bool,
) -> tuple[Matrices, Any]:
    """Calls `fn`, whose `outputs` matrices come back sharded like the first inputs."""
    mesh, height = mesh_of(matrices[0]), len(matrices[0])
    limit = height if vocab_size is None else jnp.minimum(vocab_size, height)

    def without_explicit_axes(matrices: Matrices, extra: Any) -> tuple[Matrices, Any]:
        if whole_rows and _axes(mesh_of(matrices[0]), AxisType.Auto):
            return _on_auto_axes(fn, matrices, extra, limit)
        return fn(matrices, Share.whole(height, vocab_size), extra)

    if mesh.empty:
        return without_explicit_axes(matrices, extra)
    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.explicit_axes:
            return without_explicit_axes(matrices, extra)
        if whole_rows and not _axes(mesh, AxisType.Auto):
            return _on_explicit_axes(fn, matrices, extra, limit, outputs)
        specs = tuple(jax.typeof(x).sharding.spec for x in matrices[:outputs])
        return jax.sharding.auto_axes(
            without_explicit_axes, axes=mesh.explicit_axes, out_sharding=(specs, P())
        )(matrices, extra)
