"""Records what a release stores and accepts, as fixtures that every later version must pass.

Run it once, with the release installed:

    KERAS_BACKEND=jax python tests/freeze.py tests/releases/NUMBER
"""

import inspect
import json
import os
import pickle
import shutil
import sys
from functools import partial
from pathlib import Path

import jax
import jobs
import numpy as np
import optax
import orbax.checkpoint as ocp
import reference as ref
from flax import nnx, serialization

import hilbert_head as hh

RELEASES = sorted(Path(__file__).with_name("releases").glob("[0-9]*"))
FUNCTIONS = [name for name in hh.__all__ if name.islower()]
RUN = (
    "train --data corpus.txt --out run --vocab-size 288 --steps 10 --batch-size 8 --context 16 "
    "--eval-every 5 --eval-batches 1 --checkpoint-every 5 --model.layers 1 --model.width 16 "
    "--model.head-width 8 --mesh.data 1"
)
_DECAYED = {"learning_rate": 0.1, "weight_decay": 0.1}
_VARIANTS = [
    ("hilbert", {"learning_rate": 0.1, "mu_dtype": "bfloat16", "center": False, "vocab_size": 270}),
    ("hilbert", _DECAYED),
    ("rownorm", _DECAYED),
    ("monitor_geometry", {"exact_every": 2}),
    ("normalize_diameter", {"exact": True}),
    ("paced", _DECAYED | {"beta": 0.5, "clip": 2.0}),
    ("paced", {"learning_rate": 0.1, "carry": False}),
    ("paced", {"learning_rate": 0.1, "mu_dtype": "bfloat16", "center": False, "vocab_size": 270}),
    ("limit_diameter", {"max_diameter": 1e-4}),
    ("limit_diameter", {"max_diameter": 1e-4, "carry": False}),
    ("paced", {"learning_rate": 0.1, "monitor": True}),
    ("paced", {"learning_rate": 0.1, "monitor": True, "carry": False, "relative_eps": 3.0}),
    ("lean", _DECAYED | {"monitor": True, "vocab_size": 270}),
    ("scale_by_running_gram", {"decay": 0.5, "damping": 0.01, "every": 2}),
]
MODELS = ("untied", "tied", "model_labels")


def gradient(step):
    """Two heads, one of each orientation. Beyond 256 rows, separation samples its pairs."""
    x = np.roll(ref.small(272, 8), step, axis=0) * (1 + step)
    return {"kernel": x.T, "weight": x[:24]}


def transformation(name, options):
    return getattr(hh, name)(**options)


def heads(options, step):
    return {"kernel": gradient(step)["kernel"]} if "vocab_size" in options else gradient(step)


def model_gradient(name, step):
    x = gradient(step)["kernel"]
    body = {"embed": {"embedding": x.T[::-1]}, "mlp": {"kernel": x[:, :32], "bias": x[0, :32]}}
    return body if name == "tied" else body | {"lm_head": {"kernel": x}}


def model_optimizer(name, **options):
    if name != "model_labels":
        return hh.with_paced_head(optax.adamw(0.01), 0.01, weight_decay=0.1, **options)
    others = {label: optax.adam(0.01) for label in ("embedding", "matrix", "other")}
    return optax.partition(others | {"head": hh.paced(0.01)}, hh.model_labels)


def labels_of_real_trees():
    """What `model_labels` gives for each real codebase's tree."""
    found = {}
    for model in ref.trees():
        params = {path: np.zeros(shape) for path, shape in model["params"].items()}
        found[model["source"]] = hh.model_labels(params)
    return found


class Nnx(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(272, 8, rngs=nnx.Rngs(0))
        self.lm_head = nnx.Linear(8, 272, rngs=nnx.Rngs(1))


def nnx_job():
    model, tx = Nnx(), model_optimizer("untied")
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def nnx_loss(model):
    tokens = np.arange(64)
    logits = model.lm_head(model.embed(tokens))
    return optax.softmax_cross_entropy_with_integer_labels(logits, 7 * tokens % 50).mean()


def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(nnx_loss)(model))


def signature(name):
    parameters = inspect.signature(getattr(hh, name)).parameters.values()
    return [[p.name, p.kind.name, repr(p.default)] for p in parameters]


def _cases():
    for name in FUNCTIONS:
        needed = [p[0] for p in signature(name) if p[2] == repr(inspect.Parameter.empty)]
        names = {p[0] for p in signature(name)}
        if "vocab_size" in names and "head" not in names and "vocab_axis" not in needed:
            yield name, dict.fromkeys(needed, 0.1)
    yield from _VARIANTS


def _save(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, tree)


def _freeze_states(stem, cases):
    """Each job's state after two steps, in three formats, and what its third step gives."""
    states, stored = [], {}
    for i, (tx, gradient_at) in enumerate(cases):
        params = gradient_at(9)
        state = tx.init(params)
        for step in range(2):
            state = tx.update(gradient_at(step), state, params)[1]
        states.append(jax.device_get(state))
        update, after = tx.update(gradient_at(2), state, params)
        stored[str(i)] = {"state": state, "update": update, "after": after}
    stem.with_suffix(".msgpack").write_bytes(serialization.to_bytes(stored))
    stem.with_suffix(".pickle").write_bytes(pickle.dumps(states))
    _save(stem.with_suffix(".orbax"), states)


def _freeze_library(folder):
    cases = list(_cases())
    _freeze_states(folder / "states", [(transformation(*c), partial(heads, c[1])) for c in cases])
    models = [(model_optimizer(name), partial(model_gradient, name)) for name in MODELS]
    _freeze_states(folder / "models", models)

    model, optimizer = nnx_job()
    for _ in range(2):
        nnx_step(model, optimizer)
    _save(folder / "nnx.orbax", {"model": nnx.state(model), "optimizer": nnx.state(optimizer)})
    nnx_step(model, optimizer)
    np.save(folder / "nnx_next_head.npy", model.lm_head.kernel[...])
    return {
        "cases": cases,
        "classes": {name: getattr(hh, name)._fields for name in hh.__all__ if not name.islower()},
        "labels": labels_of_real_trees(),
    }


def _freeze_jobs(folder):
    """Each job in mid-run, in three formats, and the losses with which it went on."""
    stored = {name: jax.device_get(jobs.in_mid_run(name)) for name in jobs.OPTIMIZERS}
    (folder / "jobs.msgpack").write_bytes(serialization.to_bytes(stored))
    (folder / "jobs.pickle").write_bytes(pickle.dumps(stored))
    _save(folder / "jobs.orbax", stored)
    return {"losses": {name: jobs.next_losses(name, job).tolist() for name, job in stored.items()}}


def _freeze_keras(folder):
    losses = {}
    for stem, (rule, key) in jobs.KERAS_FILES.items():
        model = jobs.keras_model(rule)
        jobs.keras_losses(model, epochs=10)
        model.save(folder / f"{stem}.keras")
        model.save_weights(folder / f"{stem}.weights.h5")
        losses[key] = jobs.keras_losses(model, epochs=3)
    return losses


def _freeze_commands(folder):
    from hilbert_head import cli

    shutil.copy(Path(hh.__file__).parents[1] / "docs/method.md", folder / "corpus.txt")
    os.chdir(folder)
    assert cli.main([*RUN.split(), "--head", "lean"]) == 0
    shutil.rmtree("run/checkpoints/10")
    for marker in Path().rglob("commit_success.txt"):
        marker.write_text("")  # Orbax writes an absolute path here, and never reads it.
    return {"run_flags": ["--head", "lean"]}


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    target.mkdir()
    facts = _freeze_library(target) | _freeze_jobs(target) | _freeze_keras(target)
    facts |= _freeze_commands(target)
    (target / "interface.json").write_text(json.dumps(facts) + "\n")
