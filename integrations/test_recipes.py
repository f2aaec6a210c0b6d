"""The recipes of docs/codebases.md, beside the optimizers that they replace.

The scripts beside this file run them inside their frameworks. A test skips what is not installed.
"""

import re
from types import SimpleNamespace

import jax
import jobs
import numpy as np
import optax
import pytest
from flax import nnx

import hilbert_head as hh
from integrations import recipes
from integrations.recipes import recipe
from integrations.replay import Found, Replay

STEPS, DECAY = 30, 0.1
SCHEDULE = optax.cosine_decay_schedule(0.05, STEPS)
ADAMW = optax.adamw(SCHEDULE, weight_decay=DECAY)
DECAYS = Found(decays=True, frozen=False, skipped=[])
each_rule = pytest.mark.parametrize("rule", ["lean", "paced"])


def clipped(tx, max_norm=0.1):
    return optax.chain(optax.clip_by_global_norm(max_norm), tx)


def replayed(tx, stock, rule="paced", max_norm=0.1, loss_scale=1):
    replay = Replay("lm_head", 1, rule, tied=False)
    tx = replay.around(tx, lambda grads, _, extra: (optax.tree.scale(loss_scale, grads), extra))
    job = {"params": jobs.initial(), "state": tx.init(jobs.initial())}
    _, losses = jobs.train(tx, job, jobs.tokens(1, STEPS, 64))
    assert losses[-1] < losses[0] - 0.5
    return replay.check(stock, SCHEDULE(np.arange(STEPS)), max_norm)


@pytest.mark.parametrize(
    ("tx", "where"),
    [
        (hh.with_paced_head(clipped(ADAMW), SCHEDULE, weight_decay=DECAY), "Step 1, .*embed"),
        (clipped(hh.with_paced_head(ADAMW, SCHEDULE, weight_decay=0)), "Head, step 0"),
        (clipped(hh.with_paced_head(ADAMW, 0.05, weight_decay=DECAY)), "Head, step 1"),
        (clipped(ADAMW), "Only a head that trains"),
        (clipped(hh.lean_adamw(SCHEDULE, weight_decay=DECAY)), "Head, step 0"),
    ],
    ids=["clipped inside", "no decay", "no schedule", "recipe ignored", "another rule"],
)
def test_the_replay_catches_a_wrong_recipe(tx, where):
    with pytest.raises(AssertionError, match=where):
        replayed(tx, clipped(ADAMW))


@each_rule
def test_maxtexts_rl_trainer(rule):
    def get_optimizer(tmvp_config, learning_rate):
        transforms = [optax.clip_by_global_norm(0.1), optax.adamw(SCHEDULE, weight_decay=DECAY)]
        return optax.chain(*transforms)

    config = SimpleNamespace(adam_weight_decay=DECAY)
    tx = recipes.edited(get_optimizer, "MaxText's RL", rule)(config, SCHEDULE)
    assert replayed(tx, get_optimizer(config, SCHEDULE), rule) == DECAYS


@each_rule
def test_tunix(rule):
    tx = recipe("Tunix", rule)["optimizer"](SCHEDULE, DECAY)
    assert replayed(clipped(tx), clipped(ADAMW), rule) == DECAYS
    assert tx.init(jobs.initial()).hyperparams["learning_rate"] == SCHEDULE(0)


def test_tunix_trains_and_logs_the_learning_rate():
    trainer = pytest.importorskip("tunix.sft.peft_trainer")
    tx = recipe("Tunix", "paced")["optimizer"](SCHEDULE, DECAY)
    model = nnx.Sequential(nnx.Embed(64, 8, rngs=nnx.Rngs(0)), nnx.Linear(8, 64, rngs=nnx.Rngs(1)))
    run = trainer.PeftTrainer(model, tx, trainer.TrainingConfig(eval_every_n_steps=9, max_steps=3))
    run.with_loss_fn(lambda model, x: -jax.nn.log_softmax(model(x))[..., 0].mean())
    run.train([{"x": np.arange(32).reshape(8, 4)}] * 3)
    assert optax.tree.get(nnx.as_pure(run.optimizer.opt_state), "PacedState").count == 3
    logged = run.metrics_logger.get_metric_history("", "learning_rate", "train")
    assert logged[-1] == pytest.approx(SCHEDULE(2))


def test_keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras, model = pytest.importorskip("keras"), jobs.keras_model("paced")
    model.compute_loss = lambda x, y, y_pred, *_, **__: keras.ops.mean(
        keras.losses.sparse_categorical_crossentropy(y, y_pred, from_logits=True)
    )
    recipe("Keras", "lean", keras=keras)["compile_model"](model, 0.05)
    losses = jobs.keras_losses(model, epochs=3)
    assert losses[-1] < losses[0] - 0.5
    assert model.optimizer.head_state.count == 24


def maxtext(opt_type, tied, mask):
    config = SimpleNamespace(
        opt_type=opt_type, logits_via_embedding=tied, adamw_mask=mask, adam_weight_decay=DECAY
    )
    names = {"config": config, "base_opt": ADAMW, "learning_rate_schedule": SCHEDULE, "re": re}
    return recipe("MaxText 0", "paced", **names)["base_opt"]


@pytest.mark.parametrize(
    ("opt_type", "tied", "mask", "decays"),
    [
        ("adamw", False, [], True),
        ("adamw", False, [".*embedding.*", ".*norm.*"], True),
        ("adam_pax", False, ["bias", "logits_dense"], False),
        ("adamw", True, ["logits_dense"], True),
        ("adamw", True, [".*embedding.*"], False),
        ("muon", False, ["logits_dense"], True),  # MaxText's Muon has no mask.
    ],
)
def test_maxtext_decays_the_head_under_its_mask(opt_type, tied, mask, decays):
    table, kernel = jax.tree.leaves(jobs.initial())
    params = {"token_embedder": {"embedding": table}}
    params |= {} if tied else {"decoder": {"logits_dense": {"kernel": kernel}}}
    tx = maxtext(opt_type, tied, mask)
    updates, state = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    head, step = (jax.tree.leaves(x)[0] for x in (params, updates))
    np.testing.assert_allclose(step, -SCHEDULE(0) * DECAY * decays * head, rtol=1e-5)
    assert [x.shape for x in jax.tree.leaves(optax.tree.get(state, "debt"))] == [head.shape]


def test_maxtext_refuses_sgd():
    with pytest.raises(ValueError, match="AdamW's units"):
        maxtext("sgd", False, [])


@each_rule
def test_levanter(rule):
    pytest.importorskip("levanter")
    from integrations import in_levanter

    ours = recipe("Levanter", rule)[f"{rule.title()}AdamConfig"]
    in_levanter.refusals(ours)
    tx = ours(0.05, DECAY, 0, warmup=0, default_weight_decay_mask=False).build(STEPS)
    stock = in_levanter.AdamConfig(0.05, DECAY, 0, warmup=0, default_weight_decay_mask=False)
    assert replayed(tx, stock.build(STEPS), rule, max_norm=1.0, loss_scale=10) == DECAYS
