"""The programs that GPUs and TPUs get, run on a CPU with their arithmetic emulated."""

import re

import emulation
import hlo
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference as ref
from catalogue import make
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

import hilbert_head as hh
from hilbert_head._core import precision as _matmul
from hilbert_head._core import rows as _rows

AXIS = {"vocab_axis": 0}
# About twice the largest errors that occur. float16 has three more bits than bfloat16.
TOLERANCE = {"cuda": 3e-3, "tpu": 0.025}


def on_axis(tx, grads, axis):
    updates = ref.steps(tx, [np.moveaxis(grad, 0, axis) for grad in grads])
    return [np.moveaxis(update, axis, 0) for update in updates]


@pytest.mark.parametrize("name", ["three_pass", "three_pass_symmetric"])
def test_three_passes_give_sixteen_bits(accelerator, name):
    x = ref.gpt2()[:64]
    assert 2.0**-22 < ref.error(getattr(_matmul, name)(x, x.T), ref.wide(x) @ x.T) < 2.0**-15


@pytest.mark.slow(but="128|cuda-768")
@pytest.mark.parametrize(("width", "axis"), [(128, 0), (768, 1), (1024, 0)])
def test_paced_keeps_the_formula_the_descent_and_the_bound(accelerator, width, axis):
    grads = ref.bursts(ref.widened(width), 10 if width == 128 else 3)
    found = on_axis(hh.paced(0.1, vocab_axis=axis), grads, axis)
    for grad, update, wanted in zip(grads, found, ref.paced(grads, 0.1), strict=True):
        assert 1e-4 < ref.error(update, wanted) < TOLERANCE[accelerator]
        assert np.sum(ref.wide(update) * grad) == pytest.approx(np.sum(wanted * grad), rel=0.01)
        assert ref.diameter(update) <= 0.2 * width**0.5


@pytest.mark.as_on("cuda")
@pytest.mark.parametrize("axis", [0, 1])
def test_a_bfloat16_gradient_goes_into_the_product_unscaled_and_loses_nothing_by_it(axis):
    grads = [x.astype(jnp.bfloat16) for x in ref.bursts(ref.widened(256), 3)]
    tx = hh.paced(0.1, vocab_axis=axis)
    for scale in (2.0**-80, 1, 2.0**90):
        found = on_axis(tx, [x * x.dtype.type(scale) for x in grads], axis)
        # Rounding the update and the debt to bfloat16 makes most of this error.
        assert max(map(ref.error, found, ref.paced(grads, 0.1))) < 0.012
    largest = [np.sign(x) * jnp.finfo(x.dtype).max for x in grads]
    assert max(map(ref.diameter, on_axis(tx, largest + grads, axis))) <= 0.2 * 256**0.5
    padded = [np.concatenate([x, x[:4] * 1e6, x[:4] * np.nan]).astype(x.dtype) for x in grads]
    tx = hh.paced(0.1, relative_eps=1, vocab_axis=axis, vocab_size=len(grads[0]))
    found = [x[:-8] for x in on_axis(tx, padded, axis)]
    assert max(map(ref.error, found, ref.paced(grads, 0.1, relative_eps=1))) < 0.012


@pytest.mark.as_on("cuda")
def test_long_sums_lose_little_by_reading_a_copy_in_bfloat16():
    grads = ref.bursts(ref.widened(256), 3)
    balanced = on_axis(hh.sinkhorn(1.0, threshold=0, **AXIS), grads, 0)
    assert 1e-6 < max(map(ref.error, balanced, ref.sinkhorn(grads, 1, threshold=0))) < 5e-4
    assert max(ref.lengths(x).max() for x in balanced) <= 0.18 * 256**0.5
    for update in on_axis(hh.paced(1.0, center=True, **AXIS), grads, 0):
        assert 1e-6 < ref.rms(update.mean(0)) / ref.rms(update) < 2e-4


@pytest.mark.slow(but="cuda-0|tpu-1")
@pytest.mark.parametrize("axis", [0, 1])
def test_the_gram_matrix_and_its_inverse_root(accelerator, axis):
    x = np.tile(ref.widened(256), (20, 1))  # Two and a half blocks, which all differ.
    x = np.float32([np.roll(part, 7 * i, axis=1) for i, part in enumerate(np.split(x, 5))])
    x = x.reshape(-1, 256)
    tx, grad = hh.scale_by_running_gram(vocab_axis=axis), np.moveaxis(x, 0, axis)
    state = jax.jit(tx.update)(grad, tx.init(grad))[1]
    gram = ref.wide(x).T @ x
    assert ref.error(state.gram[0], 0.2 * gram / gram.trace()) < TOLERANCE[accelerator] / 10
    values, vectors = np.linalg.eigh(ref.wide(state.gram[0]))
    gains = (values + 0.1 * values.mean()) ** -0.5
    wanted = (vectors * gains) @ vectors.T * np.sqrt(values.sum() / np.sum(values * gains**2))
    assert ref.error(state.preconditioner[0], wanted) < 3e-4


@pytest.mark.slow(but="tpu-0")
@pytest.mark.parametrize("axis", [0, 1])
def test_newton_schulz_keeps_the_formula(accelerator, axis):
    x = ref.widened(768)
    for matrix, tolerance in ((x, 3e-3), (np.outer(x[:, 0], x[0]), 0.02)):
        (found,) = on_axis(hh.scale_by_newton_schulz(vocab_axis=axis), [matrix], axis)
        assert ref.error(found, ref.newton_schulz(matrix)) < tolerance


@pytest.mark.slow(but="cuda")
def test_one_pass_would_not_do_for_newton_schulz(accelerator, monkeypatch):
    for name in ("three_pass", "three_pass_symmetric"):
        monkeypatch.setattr(_matmul, name, _matmul.one_pass)
    with jax.disable_jit():  # So that no cached program skips the change, or keeps it.
        found = hh.scale_by_newton_schulz(**AXIS).update(jnp.asarray(ref.gpt2()), ())[0]
    # One pass makes the iteration diverge, or else leaves it far off.
    assert (
        np.abs(found).max() == np.inf
        or np.isnan(found).any()
        or ref.error(found, ref.newton_schulz(ref.gpt2())) > 3e-3
    )


@pytest.mark.slow(but="cuda")
@pytest.mark.parametrize("platform", emulation.ACCELERATORS)
def test_separation_is_the_same_in_an_accelerators_batches(platform):
    tx, x = hh.separate_rows(**AXIS), np.float32(ref.unit(ref.momentum()))
    shift = ref.once(emulation.emulated(tx, platform), x) - x
    assert ref.error(shift, ref.once(tx, x) - x) < 1e-4


@jax.jit
def _paced_updates(grads):
    tx = hh.paced(0.1, **AXIS)
    return jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]


_TOP = float(np.finfo("float32").max)


@given(grads=arrays("float32", (3, 9, 4), elements=st.floats(-_TOP, _TOP, width=32)))
def test_the_bound_holds_for_any_finite_input(accelerator, grads):
    found = np.asarray(_paced_updates(grads))
    assert np.isfinite(found).all()
    assert max(map(ref.diameter, found)) <= 0.4


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_sixteen_bits_lose_no_range(accelerator, scale):
    grads = np.array(ref.bursts(ref.unit(ref.small()) * np.logspace(-4, 0, 300)[:, None], 3))
    grads[np.abs(grads) < 1e-7] = 0
    assert ref.error(_paced_updates(grads * np.float32(scale)), _paced_updates(grads)) < 1e-6


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_derivatives_are_not_rounded_to_sixteen_bits(scale):
    grads, weights = np.array(ref.bursts(ref.small(40, 8), 2)), ref.gaussian(2, 40, 8)

    def derivative(scale):
        return jax.grad(lambda x: scale * jnp.vdot(_paced_updates(x), weights))(grads) / scale

    with emulation.as_on("cuda"):
        found = derivative(scale)
    assert ref.error(found, derivative(1)) < 0.01


@pytest.mark.parametrize("blocks", [True, False], ids=["in blocks", "in one sum"])
def test_truncated_sums_leave_the_gram_matrix_within_the_least_damping(blocks, monkeypatch):
    x = np.outer(ref.gaussian(2**18), ref.gpt2()[0, :16])
    # Another height, so that no program with the other block size is cached.
    x = x if blocks else x[:-8]
    monkeypatch.setattr(_rows, "GRAM_BLOCK", _rows.GRAM_BLOCK if blocks else len(x))
    tx = hh.scale_by_running_gram(**AXIS)
    with emulation.as_on("cuda", truncate=True):
        values = np.linalg.eigvalsh(ref.wide(jax.jit(tx.update)(x, tx.init(x))[1].gram[0]))
    assert (values[0] > -1e-5 * values.sum()) == blocks


def test_newton_schulz_survives_truncated_sums():
    x = np.outer(ref.gaussian(2**16), ref.gpt2()[0, :16])
    with emulation.as_on("cuda", truncate=True):
        found = ref.once(hh.scale_by_newton_schulz(**AXIS), x)
    assert ref.error(found, ref.newton_schulz(x)) < 0.02


def interpreted(function, *args, platform, division_error=0.0):
    """Runs a lowering in StableHLO's reference interpreter, which keeps subnormals as a GPU does.

    Each float32 division is made wrong by the relative `division_error`.
    """

    def inexact(match):
        name, rest, kind = match.groups()
        return (
            f"%exact{name} = stablehlo.divide {rest} : {kind}\n"
            f"%error{name} = stablehlo.constant dense<{1 + division_error:.9e}> : {kind}\n"
            f"%{name} = stablehlo.multiply %exact{name}, %error{name} : {kind}"
        )

    text = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    text = re.sub(r"%(\w+) = stablehlo\.divide (.*) : (tensor<\w*f32>)", inexact, text)
    text = re.sub(r"chlo\.square (%\w+) : (\S+) -> \S+", r"stablehlo.multiply \1, \1 : \2", text)
    with mlir.make_ir_context(), ir.Location.unknown():
        inputs = [ir.DenseElementsAttr.get(x) for x in args]
        return np.array(stablehlo.eval_module(ir.Module.parse(text), inputs)[0])


@pytest.mark.parametrize(
    "name", ["lean", "paced", "paced_floored", "row_rms", "rownorm", "sinkhorn", "limit_diameter"]
)
def test_subnormal_rows_leave_a_gpus_update_finite(name):
    grads = np.tile(ref.gaussian(6, 2), (24, 1, 1))
    # One row falls silent just above the subnormal numbers, and another is always among them.
    grads[:, 0], grads[0, 0, 0], grads[:, 1] = 0, 1.3e-38, [3e-41, 0]
    tx = make(name, **AXIS)

    def updates(grads):
        return jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]

    found = interpreted(updates, grads, platform="cuda")
    assert np.isfinite(found).all()
    assert found[-1, 2:].all()


@pytest.mark.parametrize("ulps", [-198, 198])
@pytest.mark.parametrize(
    ("name", "bound"), [("paced", 0.1), ("limit_diameter", 0.1), ("normalize_diameter", 1)]
)
def test_the_bound_survives_a_tpus_division(name, bound, ulps):
    # The opposite rows are the only ones along their direction, so whitening lengthens them.
    x = np.float32([[0, 0, 3, 1], [0, 0, -3, -1], *[[1, 1, 0, 0], [-1, -1, 0, 0]] * 4])
    tx = make(name, **AXIS, **{"clip": 0.25} if name == "paced" else {})

    def update(x):
        return tx.update(x, tx.init(x))[0]

    found = interpreted(update, x, platform="tpu", division_error=ulps * 2.0**-23)
    assert (1 - 1e-4) * bound < ref.diameter(found) <= bound


@pytest.mark.parametrize("platform", emulation.ACCELERATORS)
@pytest.mark.parametrize(
    ("name", "options", "trips"),
    [
        ("paced", {}, 0),
        ("paced_monitored", {}, 0),
        ("hilbert", {}, 4),
        ("monitor", {"exact_every": 0}, 200),
    ],
)
def test_nothing_makes_the_host_wait(name, options, trips, platform):
    """It would for a loop of unknown length, which the count refuses, or one in a conditional."""
    tx, grad = make(name, **options), {"kernel": jax.ShapeDtypeStruct((768, 50257), "float32")}
    cost = hlo.traced_cost(tx.update, grad, jax.eval_shape(tx.init, grad), platform=platform)
    assert (cost["trips"], cost["conditional trips"]) == (trips, 0)
