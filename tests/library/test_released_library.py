"""Every release's calls and stored state still work, and training goes on without a jump.

Where a rule has not changed since a release, its next update must be the same too.
"""

import json
import pickle
import shutil

import chex
import freeze
import jax
import jobs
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
JOBS = [
    pytest.param(path, name, id=f"{path.name}-{name}")
    for path, interface in INTERFACES.items()
    for name in interface.get("losses", ())
]
KERAS_FILES = [
    file
    for path in freeze.RELEASES
    for file in sorted([*path.glob("*.keras"), *path.glob("*.weights.h5")])
]
SAME_RULE_SINCE = {"paced": 4, "hilbert": 4, "rownorm": 4}
# Later releases keep release 3's layouts, so `make test` leaves most of them to `make test-all`.
RELEASES = [
    pytest.param(path, id=path.name, marks=[pytest.mark.slow] if int(path.name) > 3 else [])
    for path in freeze.RELEASES
]
# Release 1 had no `paced`, and its fixtures hold no whole model and no Orbax checkpoint of a state.
since_release_2 = pytest.mark.parametrize("release", RELEASES[1:])
since_release_3 = pytest.mark.parametrize("release", RELEASES[2:])


def restore(folder, target):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, target)


def restore_raw(folder):
    with ocp.PyTreeCheckpointer() as checkpointer:
        stored = checkpointer.metadata(folder).item_metadata.tree
        args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), stored)
        return checkpointer.restore(folder, restore_args=args)


def opened(stem, index, fresh):
    """The stored state, which pickle and Flax must agree on, and the next update and state."""
    stored = serialization.msgpack_restore(stem.with_suffix(".msgpack").read_bytes())[str(index)]
    state, after = (serialization.from_state_dict(fresh, stored[k]) for k in ("state", "after"))
    pickled = pickle.loads(stem.with_suffix(".pickle").read_bytes())[index]
    assert type(pickled) is type(fresh)
    chex.assert_trees_all_equal(pickled, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, fresh)
    # Rows of padding are zero, and come back marked as new, in case they have become tokens.
    adapted = hh.adapt_state(stored["state"], fresh)
    chex.assert_trees_all_equal(jax.tree.map(lambda x, y: x * (y != 0), adapted, state), state)
    return pickled, stored["update"], after


def assert_same_arrays(found, stored):
    """In any order and under any names, since a checkpoint's dictionaries sort the fields."""
    contents = ([np.asarray(x).tobytes() for x in jax.tree.leaves(y)] for y in (found, stored))
    assert sorted(next(contents)) == sorted(next(contents))


def assert_same_step(found, released, release, rule):
    if int(release.name) < SAME_RULE_SINCE.get(rule, 1):
        ref.assert_goes_on(found, released)
    else:  # Release 5 refined `paced`'s floor, which moves these updates by 0.5%.
        refined = (rule, release.name) == ("paced", "4")
        assert ref.error(found, released) < ref.limit(0.01 if refined else 1e-4)


def assert_one_step_later(found, released):
    chex.assert_trees_all_equal_shapes_and_dtypes(found, released)
    chex.assert_tree_all_finite(found)
    counts = (optax.tree.get_all_with_path(x, "count") for x in (found, released))
    np.testing.assert_array_equal(*([count for _, count in x] for x in counts))


@pytest.mark.slow(but="^4|^5-.*-lean")
@pytest.mark.parametrize(("release", "index", "name", "options"), CASES)
def test_state_opens_and_continues(release, index, name, options):
    tx, params = freeze.transformation(name, options), freeze.heads(options, 9)
    state, expected, wanted = opened(release / "states", index, tx.init(params))
    update, after = tx.update(freeze.heads(options, 2), state, params)
    for key, found in update.items():
        tokens = options.get("vocab_size")
        pair = (x.T[:tokens] if key == "kernel" else x for x in (found, expected[key]))
        assert_same_step(*pair, release, name)
    assert_one_step_later(after, wanted)


@since_release_2
@pytest.mark.parametrize(("index", "name"), list(enumerate(freeze.MODELS)))
def test_a_whole_models_state_opens_and_continues(release, index, name):
    tx, params = freeze.model_optimizer(name), freeze.model_gradient(name, 9)
    state, expected, wanted = opened(release / "models", index, tx.init(params))
    update, after = tx.update(freeze.model_gradient(name, 2), state, params)
    layer, leaf = ("embed", "embedding") if name == "tied" else ("lm_head", "kernel")
    heads = (x.pop(layer)[leaf] for x in (update, expected))
    assert_same_step(*heads, release, "paced")
    assert max(jax.tree.leaves(jax.tree.map(ref.error, update, expected))) < 1e-4
    assert_one_step_later(after, wanted)


@pytest.mark.slow(but="^(3-(paced|added_tokens|sinkhorn|rownorm)|5-.*lean)$")
@pytest.mark.parametrize(("release", "name"), JOBS)
def test_a_job_in_mid_run_goes_on_with_no_jump_in_its_loss(release, name):
    job = pickle.loads((release / "jobs.pickle").read_bytes())[name]
    stored = serialization.msgpack_restore((release / "jobs.msgpack").read_bytes())[name]
    assert_same_arrays(stored, job)
    job["state"] = hh.adapt_state(stored["state"], jobs.template(name)["state"])
    assert (jobs.next_losses(name, job) < np.add(INTERFACES[release]["losses"][name], 0.01)).all()


@since_release_3
def test_orbax_checkpoints_hold_the_same_jobs(release):
    raw = restore_raw(release / "jobs.orbax")
    for name, job in pickle.loads((release / "jobs.pickle").read_bytes()).items():
        assert_same_arrays(raw[name], job)
        fresh = jobs.template(name)["state"]
        found, wanted = (hh.adapt_state(x["state"], fresh) for x in (raw[name], job))
        chex.assert_trees_all_equal(found, wanted)
        if "injected" not in name:  # There the hyperparameters are the new optimizer's.
            chex.assert_trees_all_equal(found, job["state"])


@pytest.mark.slow(but="^3|lean")
@pytest.mark.parametrize("file", KERAS_FILES, ids=lambda x: f"{x.parent.name}-{x.name}")
def test_a_keras_file_goes_on_with_no_jump_in_its_loss(file, tmp_path):
    keras = pytest.importorskip("keras")
    rule, key = jobs.KERAS_FILES[file.name.partition(".")[0]]
    model, path = jobs.keras_model(rule), shutil.copy(file, tmp_path)
    if file.suffix == ".keras":
        pytest.importorskip("keras", "3.16", "An older Keras cannot read the layers of this file.")
        model = keras.saving.load_model(path)
    else:
        model.optimizer.build(model.trainable_weights)
        model.load_weights(path)
    assert model.optimizer.head_state.count == model.optimizer.iterations.value == 160
    assert all(x.numpy().any() for x in model.optimizer.variables if x.ndim)
    found, released = jobs.keras_losses(model, epochs=3), INTERFACES[file.parent][key]
    np.testing.assert_allclose(found, released, atol=0.02)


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


@pytest.mark.slow(but="^[23]")
@pytest.mark.parametrize(
    "folder",
    [folder for release in freeze.RELEASES for folder in sorted(release.glob("nnx*.orbax"))],
    ids=lambda folder: f"{folder.parent.name}-{folder.stem}",
)
def test_an_nnx_checkpoint_in_any_layout_resumes_through_adapt_state(folder):
    model, optimizer = freeze.nnx_job()
    raw = restore_raw(folder)
    nnx.update(model, hh.adapt_state(raw["model"], nnx.state(model)))
    nnx.update(optimizer, hh.adapt_state(raw["optimizer"], nnx.state(optimizer)))
    assert_same_arrays(nnx.state(optimizer), raw["optimizer"])
    before = np.array(model.lm_head.kernel[...])
    freeze.nnx_step(model, optimizer)
    wanted = np.load(folder.with_name(f"{folder.stem}_next_head.npy"))
    assert_same_step(model.lm_head.kernel[...] - before, wanted - before, folder.parent, "paced")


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
