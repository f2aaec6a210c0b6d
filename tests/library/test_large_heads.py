"""Heads whose Gram matrix is summed in several blocks, the last of them short."""

import functools

import jax
import numpy as np
import pytest
import reference as ref
from catalogue import make
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

both_axes = pytest.mark.parametrize("axis", [0, 1])


@functools.cache
def head():
    x = np.tile(ref.widened(131), (32, 1))[:32_027]
    x = x * np.random.default_rng(0).uniform(0.5, 1.5, x.shape).astype(np.float32)
    return x


def once(name, x, axis):
    return np.moveaxis(ref.once(make(name, vocab_axis=axis), np.moveaxis(x, 0, axis)), axis, 0)


@pytest.mark.slow(but="0$")
@both_axes
@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("paced", lambda x: ref.paced([x], 0.1)[0]),
        ("rownorm", lambda x: next(ref.rownorm([x], 0.1))),
        ("normalize_rows", ref.unit),
        ("newton_schulz", ref.newton_schulz),
    ],
)
def test_updates_agree_with_float64(name, exact, axis):
    assert ref.error(once(name, head(), axis), exact(head())) < ref.limit(
        3e-4 if "newton" in name else 5e-5
    )


@both_axes
@pytest.mark.parametrize("name", ["center_rows", "rownorm"])
def test_one_bad_entry_shows_wherever_it_is(name, axis):
    for place, value in (((5, 7), np.nan), ((-1, -1), np.nan), ((20_000, 64), -np.inf)):
        x = head().copy()
        x[place] = value
        assert np.isnan(once(name, x, axis)).all()


def test_the_derivative():
    tx, x = make("normalize_rows", vocab_axis=0), head()
    found = jax.jit(jax.grad(lambda x: tx.update(x, tx.init(x))[0].sum()))(x)
    unit, length = ref.unit(x), ref.lengths(x)
    assert ref.error(found * length, 1 - unit * unit.sum(axis=1, keepdims=True)) < 1e-5


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_of_one_device(kind):
    mesh = jax.make_mesh((1,), ("data",), (kind,), devices=jax.devices()[:1])
    x = jax.device_put(head(), NamedSharding(mesh, P("data")))
    assert ref.error(
        ref.once(make("paced", vocab_axis=0), x), ref.paced([head()], 0.1)[0]
    ) < ref.limit(5e-5)
