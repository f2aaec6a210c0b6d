"""Each recipe of docs/codebases.md trains a little, wherever its framework is installed."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import jax
import jobs
import numpy as np
import optax
import pytest
from flax import nnx

import hilbert_head as hh

PAGE = (Path(__file__).parents[2] / "docs/codebases.md").read_text()
SCHEDULE = optax.cosine_decay_schedule(0.05, 30)


def section(title):
    return PAGE.split(f"\n## {title}")[1].split("\n## ")[0]


def recipe(title, **names):
    names |= {
        "hh": hh,
        "optax": optax,
        "Any": Any,
        "dataclasses": dataclasses,
        "__name__": __name__,
    }
    exec(re.search(r"```python\n(.*?)```", section(title), re.S)[1], names)
    return names


def assert_trains(tx):
    job = {"params": jobs.initial(), "state": tx.init(jobs.initial())}
    job, losses = jobs.train(tx, job, jobs.tokens(1, 30, 64))
    assert losses[-1] < losses[0] - 0.5
    assert hh.read_geometry(job["state"])["largest_debt"] > 0


@pytest.mark.parametrize("form", ["line", "logged", "partition"])
def test_tunix(form):
    tx = recipe("Tunix")["optimizers"](SCHEDULE)[form]
    assert_trains(tx)
    trainer = pytest.importorskip("tunix.sft.peft_trainer")
    model = nnx.Sequential(nnx.Embed(64, 8, rngs=nnx.Rngs(0)), nnx.Linear(8, 64, rngs=nnx.Rngs(1)))
    run = trainer.PeftTrainer(model, tx, trainer.TrainingConfig(eval_every_n_steps=9, max_steps=3))
    run.with_loss_fn(lambda model, x: -jax.nn.log_softmax(model(x))[..., 0].mean())
    run.train([{"x": np.arange(32).reshape(8, 4)}] * 3)
    assert optax.tree.get(nnx.as_pure(run.optimizer.opt_state), "PacedState").count == 3


def test_keras():
    keras, model = pytest.importorskip("keras"), jobs.keras_model()
    model.compute_loss = lambda x, y, y_pred, *_, **__: keras.ops.mean(
        keras.losses.sparse_categorical_crossentropy(y, y_pred, from_logits=True)
    )
    recipe("Keras", keras=keras)["compile_with_paced_head"](model, 0.05)
    losses = jobs.keras_losses(model, epochs=3)
    assert losses[-1] < losses[0] - 0.5
    assert model.optimizer.head_state.count == 24


def test_maxtext():
    optimizers = pytest.importorskip("maxtext.optimizers.optimizers")
    names = {"hh": hh, "learning_rate_schedule": SCHEDULE}
    names["base_opt"] = optimizers.adam_pax(SCHEDULE, 0.9, 0.95, 1e-8, 0, 0.1)
    exec(re.search(r"`(base_opt = .*?)`", section("MaxText"))[1], names)
    assert_trains(names["base_opt"])


def test_levanter():
    config = pytest.importorskip("levanter.optim.config")
    names = recipe("Levanter", OptimizerConfig=config.OptimizerConfig, AdamConfig=config.AdamConfig)
    assert_trains(names["PacedAdamConfig"](learning_rate=0.05).build(30))


def test_transformers():
    assert_trains(recipe("Transformers")["optimizer"](SCHEDULE))
