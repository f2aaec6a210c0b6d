"""On 8 simulated devices: values, shardings, and what the compiler made of them."""

import math
import re
import subprocess
import sys
from pathlib import Path

import emulation
import hlo
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference as ref
from catalogue import FACTORIES, make
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hilbert_head as hh

pytestmark = pytest.mark.mesh
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
KINDS = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)}
SPECS = {"vocab": P(None, "b"), "hidden": P("a", None), "both": P("a", "b"), "neither": P()}
every_kind = pytest.mark.parametrize("kind", KINDS)


def place(x, kind, spec):
    return jax.device_put(x, NamedSharding(jax.make_mesh((4, 2), ("a", "b"), KINDS[kind]), spec))


def compiled(tx, x):
    state = tx.init({"kernel": x})
    update = jax.jit(tx.update).lower({"kernel": x}, state).compile()
    step, after = update({"kernel": x}, state)
    assert step["kernel"].sharding.is_equivalent_to(x.sharding, 2)
    for old, new in zip(jax.tree.leaves(state), jax.tree.leaves(after), strict=True):
        if old.shape == (len(x), len(x)):
            for square in (old, new):
                assert square.sharding.shard_shape(old.shape) == (len(x) // 8, len(x))
        elif x.shape[1] in old.shape:
            spec = [
                a if n == size else None
                for a, n, size in zip(
                    [*x.sharding.spec, None, None], old.shape, x.shape, strict=False
                )
            ]
            wanted = NamedSharding(x.sharding.mesh, P(*spec))
            assert old.sharding.is_equivalent_to(wanted, 2)
            assert new.sharding.is_equivalent_to(wanted, 2)
    return np.asarray(step["kernel"]).T, update


def holds_a_fair_share(update, x):
    """No array on a device is larger than its shard of the head `x`, but for a little padding.

    Of a replicated head that is the whole, so there a device may be sent the other devices' rows of
    the update, and little else.
    """
    if x.sharding.is_fully_replicated:
        assert hlo.compiled_cost(update.as_text(), 8)["bytes"] <= 1.1 * x.nbytes
    shard = math.prod(x.sharding.shard_shape(x.shape))
    return hlo.largest_array(update.as_text()) <= 1.01 * shard


@pytest.mark.slow(but="both-mixed")
@every_kind
@pytest.mark.parametrize("spec", SPECS)
def test_hilbert_equals_one_device_and_never_gathers(kind, spec):
    x = ref.momentum()[:4090].T
    tx = hh.hilbert(0.1, max_shift=0, vocab_size=4087)
    found, update = compiled(tx, place(x, kind, SPECS[spec]))
    assert ref.error(found, ref.once(tx, {"kernel": x})["kernel"].T) < 1e-4
    assert holds_a_fair_share(update, place(x, kind, SPECS[spec]))


@pytest.mark.slow(but="both-auto|vocab-explicit")
@every_kind
@pytest.mark.parametrize("spec", SPECS)
def test_paced_equals_one_device_and_never_gathers(kind, spec):
    grads = [np.roll(ref.momentum()[:4090].T, step, axis=step % 2) for step in range(10)]
    tx, placed = hh.paced(0.1, vocab_size=4087), [place(x, kind, SPECS[spec]) for x in grads]
    found, alone = (ref.steps(tx, [{"kernel": x} for x in xs]) for xs in (placed, grads))
    for a, b in zip(found, alone, strict=True):
        assert ref.error(a["kernel"], b["kernel"]) < 1e-5
    assert holds_a_fair_share(compiled(tx, placed[0])[1], placed[0])


@pytest.mark.slow(but="both-auto-cuda|hidden-explicit-cpu")
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@every_kind
@pytest.mark.parametrize("spec", ["vocab", "hidden", "both"])
def test_lean_equals_float64_and_never_gathers(spec, kind, platform):
    grads = np.array([np.roll(ref.momentum()[:4090].T, t, axis=t % 2) for t in range(10)])
    grads[..., 4087:] = np.nan
    placed = [place(x, kind, SPECS[spec]) for x in grads]
    tx = emulation.emulated(hh.lean(0.1, vocab_size=4087), platform)
    found = ref.steps(tx, [{"kernel": x} for x in placed])
    for update, wanted in zip(found, ref.lean(grads.mT[:, :4087], 0.1), strict=True):
        assert ref.error(update["kernel"].T[:4087], wanted) < 1e-3
    assert holds_a_fair_share(compiled(tx, placed[0])[1], placed[0])


@pytest.mark.slow(but="cuda-explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_an_accelerators_program_on_a_mesh(kind, accelerator):
    grads = ref.bursts(ref.widened(256, rows=512), 3)
    placed = [place(x.T, kind, SPECS["both"]) for x in grads]
    found = ref.steps(hh.paced(0.1, vocab_axis=1), placed)
    for update, wanted in zip(found, ref.paced(grads, 0.1), strict=True):
        assert 1e-4 < ref.error(update.T, wanted) < {"cuda": 3e-3, "tpu": 0.025}[accelerator]
        assert ref.diameter(update.T) <= 0.2 * 256**0.5
    found = ref.once(hh.scale_by_newton_schulz(vocab_axis=1), placed[0])
    assert ref.error(found.T, ref.newton_schulz(grads[0])) < 2e-3


@pytest.mark.slow(but="both")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("spec", ["vocab", "hidden", "both"])
@pytest.mark.parametrize("name", ["paced_floored", "sinkhorn"])
def test_statistics_over_all_rows_cross_devices_and_skip_padding(name, kind, spec):
    x = np.pad(ref.momentum()[:4087].T, ((0, 0), (0, 3)), constant_values=1e6)
    found, update = compiled(make(name, vocab_size=4087), place(x, kind, SPECS[spec]))
    rule = {"sinkhorn": ref.sinkhorn, "paced_floored": lambda *a: ref.paced(*a, relative_eps=1)}
    assert ref.error(found[:4087], *rule[name]([x.T[:4087]], 0.1)) < 1e-4
    assert holds_a_fair_share(update, place(x, kind, SPECS[spec]))


@pytest.mark.slow(but="paced|lean")
@pytest.mark.parametrize(
    "name", ["lean", "paced", "newton_schulz", "normalize_diameter", "monitor"]
)
@pytest.mark.parametrize(
    "spec", [P(("a", "b")), P(None, ("a", "b")), P(None, ("b", "a")), P("b", "a")], ids=str
)
def test_no_layout_on_auto_axes_makes_the_compiler_gather(name, spec):
    x = place(np.zeros((64, 8192), "float32"), "auto", spec)
    update = compiled(make(name, **{"exact_every": 0} if name == "monitor" else {}), x)[1]
    assert holds_a_fair_share(update, x)
    if name != "monitor":  # Its loop would be counted at its greatest length.
        assert hlo.compiled_cost(update.as_text(), 8, 8)["bytes"] < 0.7 * x.nbytes


@pytest.mark.slow
def test_nothing_is_gathered_on_a_pod_of_64_by_4():
    command = [sys.executable, "-m", "benchmarks.pod", "--tokens", "131072", "--width", "1024"]
    subprocess.run([*command, "lean", "paced"], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.slow(but="7-explicit|12-auto")
@every_kind
@pytest.mark.parametrize("width", [6, 7, 12])
def test_square_state_of_any_width_under_a_traced_init(kind, width):
    x, tx = ref.small(304, width).T, hh.scale_by_running_gram(vocab_axis=1)
    placed = place(x, kind, SPECS["vocab"])
    state = jax.jit(tx.init)(placed)
    step, after = jax.jit(tx.update)(placed, state)
    assert ref.error(step, ref.once(tx, x)) < 1e-3
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, state)
    assert state.gram[0].sharding.shard_shape((width, width))[0] == {6: 3, 7: 7, 12: 3}[width]


@every_kind
def test_a_sharded_bias(kind):
    x, tx = ref.gaussian(304), hh.limit_diameter(1.0)
    assert ref.error(ref.steps(tx, [place(x, kind, P("a"))] * 2), ref.steps(tx, [x] * 2)) < 1e-6


@pytest.mark.slow
@every_kind
def test_separation_is_as_good_and_the_bound_holds(kind):
    x = ref.momentum()
    tx, grad = hh.hilbert(0.1), {"kernel": place(x.T, kind, SPECS["both"])}
    found, update = compiled(tx, grad["kernel"])
    assert 0.07 < ref.diameter(found) <= 0.1
    # One step's closest pair is a matter of luck, so compare over several.
    ratios, state = [], tx.init(grad)
    for alone in ref.steps(hh.hilbert(0.1, vocab_axis=0), [x] * 6):
        step, state = jax.jit(tx.update)(grad, state)
        ratios.append(ref.ratio(np.asarray(step["kernel"]).T) / ref.ratio(alone))
    assert np.mean(ratios) > 0.98
    assert holds_a_fair_share(update, grad["kernel"])


@pytest.mark.slow(but="explicit")
@pytest.mark.parametrize(
    ("kind", "spec"), [("auto", P("a", "b")), ("auto", P(("a", "b"))), ("explicit", P(("a", "b")))]
)
def test_a_device_needs_a_few_shards_of_memory(kind, spec):
    grad = {"kernel": place(np.zeros((256, 50257 + (len(spec) == 2)), np.float32), kind, spec)}
    tx = hh.hilbert(0.1)
    update = jax.jit(tx.update).lower(grad, tx.init(grad)).compile()
    assert update.memory_analysis().temp_size_in_bytes < 6 * grad["kernel"].nbytes / 8


@pytest.mark.slow(but="explicit-(?!separate|diameter|monitor|paced$|paced_no|lean_)")
@pytest.mark.parametrize("name", [name for name in FACTORIES if name != "hilbert"])
@every_kind
def test_every_piece(name, kind):
    x = ref.small(302).T
    found, _ = compiled(make(name), place(x, kind, SPECS["both"]))
    expected = ref.once(make(name), {"kernel": x})["kernel"].T
    if name.startswith("separate"):
        assert ref.ratio(found) > 0.9 * ref.ratio(expected)
    else:
        assert ref.error(found, expected) < 1e-3


def test_twins_on_different_devices_separate():
    x = ref.unit(ref.gaussian(1024, 16)).astype(np.float32)
    x[-1] = x[0]
    assert (
        ref.ratio(compiled(hh.separate_rows(), place(x.T, "explicit", P(None, ("a", "b"))))[0])
        > 0.02
    )


@pytest.mark.slow(but="normalize_diameter|monitor$")
@pytest.mark.parametrize("name", FACTORIES)
def test_no_single_row_is_looked_up_in_a_whole_head(name):
    """A GPU's compiler would gather the head for that. A CPU's would not, so read the program."""
    tx, grads = make(name), {"kernel": place(ref.momentum().T, "auto", SPECS["vocab"])}
    program = jax.jit(tx.update).lower(grads, tx.init(grads)).as_text()
    assert "tensor<64x4096xf32>" in program
    lookup = r"stablehlo\.(gather|dynamic_slice).*\(tensor<64x4096xf32>.* -> tensor<64(x1)?xf32>"
    assert not re.search(lookup, program)


@pytest.mark.slow(but="both-explicit")
@every_kind
@pytest.mark.parametrize("spec", ["both", "hidden"])
def test_measurements(kind, spec):
    x, hidden = ref.momentum()[: 4094 - (spec == "hidden")], ref.gaussian(8, 64)

    def measure(x, hidden):
        pairs = hh.farthest_pair(x, vocab_axis=1), hh.closest_pair(x, vocab_axis=1)
        return pairs, hh.diameter_bound(x, vocab_axis=1), hh.hilbert_rms(x, hidden, vocab_axis=1)

    inputs = place(x.T, kind, SPECS[spec]), place(hidden, kind, P("a"))
    sharded = jax.jit(measure).lower(*inputs).compile()
    np.testing.assert_allclose(
        *(jax.tree.leaves(out) for out in (sharded(*inputs), measure(x.T, hidden))), rtol=1e-3
    )
    assert "collective-permute" in sharded.as_text()
    text = sharded.as_text().replace("f32[512,512]", "")  # The search's tiles have a fixed size.
    assert hlo.largest_array(text) <= 1.01 * x.size / (8 if spec == "both" else 4)


@pytest.mark.slow
@every_kind
def test_eagerly_and_under_a_context_mesh(kind):
    x = place(ref.gaussian(4, 6), kind, SPECS["both"])
    cloud = hh.maximize_separation(x, vocab_axis=0)
    assert cloud.sharding.is_equivalent_to(x.sharding, 2)
    assert ref.ratio(cloud) > 0.995
    logits = ref.gaussian(4, 6)
    np.testing.assert_allclose(hh.hilbert_distance(x, 2 * x), np.ptp(logits, axis=1), rtol=1e-5)
    with jax.set_mesh(x.sharding.mesh):
        tx = hh.rownorm(0.1, weight_decay=0.1, vocab_axis=1, vocab_size=5)
        state = jax.jit(tx.init)(x)
        assert state.momentum.sharding.is_equivalent_to(x.sharding, 2)
        found = tx.update(x, state, x)[0]
        assert hh.diameter(x, vocab_axis=1) == pytest.approx(ref.diameter(logits.T), rel=1e-4)
    assert ref.error(found, ref.steps(tx, [logits], logits)[0]) < 1e-5


@pytest.mark.slow(but="^paced$")
@pytest.mark.parametrize("name", FACTORIES)
def test_a_split_head_is_refused_in_manual_code(name):
    tx, x = make(name, vocab_axis=0), ref.gaussian(64, 8)
    mesh = jax.make_mesh((8,), ("a",), (AUTO,))

    def step(x):
        return tx.update(x, tx.init(x))[0]

    for check in (True, False):
        with pytest.raises(ValueError, match="outside shard_map"):
            jax.shard_map(step, mesh=mesh, in_specs=P("a"), out_specs=P("a"), check_vma=check)(x)
    with pytest.raises(ValueError, match="replicated=True"):
        jax.pmap(step)(x.reshape(8, 8, 8))


@pytest.mark.slow
def test_a_whole_head_works_in_manual_code():
    grads = np.stack([ref.small() * (k + 1) for k in range(8)])
    expected = ref.once(hh.hilbert(0.1, vocab_axis=0), grads.mean(axis=0))

    def step(x, **options):
        tx, x = hh.hilbert(0.1, vocab_axis=0, **options), jax.lax.pmean(x, "a")
        return tx.update(x, tx.init(x))[0]

    found = jax.pmap(lambda x: step(x, replicated=True), "a")(grads)
    assert ref.error(np.asarray(found)[3], expected) < 5e-3
    mesh = jax.make_mesh((8,), ("a",), (AUTO,))
    mapped = jax.shard_map(lambda x: step(x[0]), mesh=mesh, in_specs=P("a"), out_specs=P())
    assert ref.error(jax.jit(mapped)(jnp.asarray(grads)), expected) < 5e-3
