"""Every release's calls and stored state still work, and give the same updates."""

import json
import pickle

import chex
import flax
import freeze
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import reference as ref
from flax import nnx, serialization

import hilbert_head as hh

INTERFACES = {path: json.loads((path / "interface.json").read_text()) for path in freeze.RELEASES}
CASES = [
    pytest.param(path, i, *case, id=f"{path.name}-{i}-{case[0]}")
    for path, interface in INTERFACES.items()
    for i, case in enumerate(interface["cases"])
]
# Release 1 had no `paced`, and its fixtures hold no whole model and no Orbax checkpoint of a state.
since_release_2 = pytest.mark.parametrize("release", freeze.RELEASES[1:], ids=lambda p: p.name)


def restore(folder, target):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, target)


def opened(stem, index, fresh):
    """The stored state, which pickle and Flax must agree on, and the next update and state."""
    stored = serialization.msgpack_restore(stem.with_suffix(".msgpack").read_bytes())[str(index)]
    state, after = (serialization.from_state_dict(fresh, stored[k]) for k in ("state", "after"))
    pickled = pickle.loads(stem.with_suffix(".pickle").read_bytes())[index]
    assert type(pickled) is type(fresh)
    chex.assert_trees_all_equal(pickled, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, fresh)
    return pickled, stored["update"], after


def assert_same_state(found, wanted):
    for a, b in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        np.testing.assert_allclose(ref.wide(a), ref.wide(b), rtol=0.01, atol=1e-9)


@pytest.mark.slow(but="^2")
@pytest.mark.parametrize(("release", "index", "name", "options"), CASES)
def test_state_opens_and_continues(release, index, name, options):
    tx, params = freeze.transformation(name, options), freeze.heads(options, 9)
    state, expected, wanted = opened(release / "states", index, tx.init(params))
    update, after = tx.update(freeze.heads(options, 2), state, params)
    for key, found in update.items():
        if key == "weight" and name in ("hilbert", "separate_rows"):
            # So few rows get thirty steps of ascent, which amplify rounding.
            assert ref.ratio(found) == pytest.approx(ref.ratio(expected[key]), rel=0.1)
        else:
            assert ref.error(found, expected[key]) < (2e-3 if "hilbert" in name else 2e-4)
    if name == "monitor_geometry":  # Its bound may tighten.
        assert after.diameter <= after.diameter_bound <= wanted.diameter_bound * 1.0001
        wanted = wanted._replace(diameter_bound=after.diameter_bound)
    assert_same_state(after, wanted)


@since_release_2
@pytest.mark.parametrize(("index", "name"), list(enumerate(freeze.MODELS)))
def test_a_whole_models_state_opens_and_continues(release, index, name):
    tx, params = freeze.model_optimizer(name), freeze.model_gradient(name, 9)
    state, expected, wanted = opened(release / "models", index, tx.init(params))
    update, after = tx.update(freeze.model_gradient(name, 2), state, params)
    assert max(jax.tree.leaves(jax.tree.map(ref.error, update, expected))) < 1e-4
    assert_same_state(after, wanted)


@since_release_2
def test_orbax_checkpoints_hold_the_same_states(release):
    cases = INTERFACES[release]["cases"]
    fresh = {
        "states": [freeze.transformation(*case).init(freeze.heads(case[1], 9)) for case in cases],
        "models": [
            freeze.model_optimizer(name).init(freeze.model_gradient(name, 9))
            for name in freeze.MODELS
        ],
    }
    for stem, target in fresh.items():
        pickled = pickle.loads((release / f"{stem}.pickle").read_bytes())
        chex.assert_trees_all_equal(restore(release / f"{stem}.orbax", target), pickled)


@since_release_2
@pytest.mark.skipif(
    flax.__version__ < "0.12", reason="It was written with Flax 0.12, which boxes masked leaves."
)
def test_an_nnx_optimizer_resumes_from_orbax(release):
    model, optimizer = freeze.nnx_job()
    target = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    restored = restore(release / "nnx.orbax", target)
    nnx.update(model, restored["model"])
    nnx.update(optimizer, restored["optimizer"])
    before = np.array(model.lm_head.kernel[...])
    freeze.nnx_step(model, optimizer)
    wanted = np.load(release / "nnx_next_head.npy")
    assert ref.error(model.lm_head.kernel[...] - before, wanted - before) < 1e-4


@since_release_2
@pytest.mark.parametrize(("name", "options"), freeze.WIDE, ids=[name for name, _ in freeze.WIDE])
def test_a_full_rank_head_of_a_real_width(release, name, options):
    wanted = np.load(release / "wide.npz")[name]
    assert max(map(ref.error, freeze.wide_results(name, options), wanted)) < 1e-4


@pytest.mark.parametrize("name", ["paced", "scale_by_row_rms"])
def test_new_options_add_nothing_to_the_state_of_inject_hyperparams(name):
    released = {"paced": {"learning_rate", "beta", "weight_decay"}}.get(name, {"beta", "clip"})
    tx = optax.inject_hyperparams(getattr(hh, name))(0.5)
    assert set(tx.init({"kernel": np.ones((2, 3))}).hyperparams) == released


@since_release_2
def test_labels_and_fields_remain(release):
    assert freeze.labels_of_real_trees() == INTERFACES[release]["labels"]
    for name, fields in INTERFACES[release]["classes"].items():
        assert list(getattr(hh, name)._fields) == fields


@pytest.mark.parametrize("release", INTERFACES, ids=lambda path: path.name)
def test_signatures_only_gain_optional_keywords(release):
    for name, old in INTERFACES[release]["signatures"].items():
        new = freeze.signature(name)
        if name == "with_paced_head":  # Its `**options` were `paced`'s keywords, and are now named.
            passed_on = INTERFACES[release]["signatures"]["paced"]
            assert {p[0] for p in passed_on} <= {p[0] for p in new}
            old = [p for p in old if p[1] != "VAR_KEYWORD"]
        assert [p for p in new if p in old] == old
        assert all(p[1] == "KEYWORD_ONLY" and "empty" not in p[2] for p in new if p not in old)
