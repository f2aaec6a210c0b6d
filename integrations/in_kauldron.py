"""python -m integrations.in_kauldron

Kauldron's trainer on a small Linen model: untied, tied, and with all but the head frozen. Each run
is sharded over four devices, and is then repeated with a stop and a resume half way. It needs
Python 3.12 and `pip install kauldron==1.4.4 'jax<0.12.2' 'numpy<2.6' .`.
"""

import dataclasses
import tempfile
from importlib.metadata import version
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from kauldron import kd, konfig
from kauldron.inspect.profile_utils import NoopProfiler

from integrations.recipes import recipe
from integrations.replay import Found, Replay
from integrations.watch import Watch, text

with konfig.imports():
    import optax as optax_config

RATE, DECAY, WIDTH, STEPS = 0.01, 0.1, 64, 30


class Model(nn.Module):
    tied: bool
    tokens: kd.kontext.Key = "batch.inputs"

    @nn.compact
    def __call__(self, tokens: jax.Array) -> dict[str, jax.Array]:
        table = nn.Embed(256, WIDTH, name="embedder")
        x = table(tokens)
        x = nn.RMSNorm()(x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(x))))
        return {"logits": table.attend(x) if self.tied else nn.Dense(256, name="lm_head")(x)}


def _trainer(tx: optax.GradientTransformation, tied: bool, folder: str) -> kd.train.Trainer:
    # This pipeline starts again when a run resumes, so an epoch ends just where the run stops.
    rows = text(33)[: 8 * (STEPS // 2)]
    batches = {"inputs": rows[:, :-1], "labels": rows[:, 1:, None]}
    loss = kd.losses.SoftmaxCrossEntropyWithIntLabels(logits="preds.logits", labels="batch.labels")
    return kd.train.Trainer(
        seed=0,
        workdir=folder,
        train_ds=kd.data.InMemoryPipeline(loader=lambda: batches, batch_size=8, num_epochs=None),
        model=Model(tied),
        train_losses={"xent": loss},
        num_train_steps=STEPS - 1,  # Kauldron counts from 0 to this, inclusive.
        optimizer=tx,
        profiler=NoopProfiler(),
        sharding=kd.sharding.ShardingStrategy(
            params=kd.sharding.FSDPSharding(min_size_to_shard_mb=0)
        ),
        checkpointer=kd.ckpts.Checkpointer(save_interval_steps=STEPS // 2),
    )


def _loss(params: Any, tied: bool) -> float:
    rows = text(33)[:64]
    logits = Model(tied).apply({"params": params}, rows[:, :-1])["logits"]
    return float(optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean())


def main(case: str) -> None:
    tied = case == "tied"
    cfg = konfig.ConfigDict()
    cfg.schedules = {"learning_rate": optax_config.cosine_decay_schedule(RATE, STEPS, 0.1)}
    recipe("Kauldron", "lean", cfg=cfg, konfig=konfig)
    resolved = konfig.resolve(cfg)
    tx, schedule = resolved.optimizer, resolved.schedules["learning_rate"]
    stock = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=DECAY))
    if case == "head alone":
        tx, stock = (kd.optim.partial_updates(x, kd.optim.select("lm_head")) for x in (tx, stock))
    head = ("embedding", 0) if tied else ("['lm_head']['kernel']", 1)
    watch, replay = Watch(*head, "lean", decay=DECAY * RATE), Replay(*head, "lean", tied=tied)

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        whole, _ = _trainer(watch.around(replay.around(tx)), tied, first).train()
        trainer = _trainer(tx, tied, second)
        dataclasses.replace(trainer, stop_after_steps=STEPS // 2 + 1).train()
        resumed, _ = trainer.train()
    jax.effects_barrier()
    losses = [_loss(step.params, tied) for step in replay.steps]
    watch.report(f"Kauldron {version('kauldron')}, {case}", losses, RATE, WIDTH)
    if case != "head alone":  # There the norm that is clipped leaves out the frozen layers.
        found = replay.check(stock, [schedule(i) for i in range(STEPS)], 1.0)
        assert found == Found(decays=True, frozen=False, skipped=[])
    pairs = zip(*map(jax.tree.leaves, (whole.params, resumed.params)), strict=True)
    gap = max(np.abs(a - b).max() for a, b in pairs)
    print(f"RESULT {case}: the resumed run's weights differ by at most {gap:.1e}")
    assert gap < RATE / 1000


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    for case in ("untied", "tied", "head alone"):
        main(case)
