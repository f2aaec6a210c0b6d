"""python -m benchmarks.codebases.in_levanter untied|tied

It needs `pip install marin-levanter==0.2.227.dev40316220070 .` on Python 3.12.
"""

import dataclasses
import sys
import tempfile
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import haliax
import jax
import jax.numpy as jnp
import levanter.tracker
import numpy as np
import optax
from levanter.checkpoint import CheckpointerConfig
from levanter.data.dataset import ListAsyncDataset
from levanter.data.text.datasets import DirectDatasetComponent, LmDataConfig
from levanter.data.text.examples import GrugLmExample
from levanter.distributed import DistributedConfig
from levanter.main import train_lm
from levanter.models.llama import LlamaConfig
from levanter.optim.config import AdamConfig, OptimizerConfig
from levanter.optim.skipstep import SkipStepConfig
from levanter.trainer import TrainerConfig

import hilbert_head as hh
from benchmarks.codebases.watch import Watch, text

RATE, WIDTH, STEPS = 0.01, 64, 30


@OptimizerConfig.register_subclass("paced_adam")
@dataclasses.dataclass(frozen=True)
class PacedAdamConfig(AdamConfig):
    def build(self, num_train_steps: int) -> optax.GradientTransformation:
        # Levanter's Adam alone, at a constant learning rate of 1.
        bare = dict(max_grad_norm=None, skip_bad_steps=False, weight_decay=0)
        constant = dict(learning_rate=1, lr_schedule="constant", warmup=0, rewarmup=0)
        adam = AdamConfig.build(dataclasses.replace(self, **bare, **constant), num_train_steps)

        def optimizer(learning_rate: float) -> optax.GradientTransformation:
            decay = learning_rate * self.weight_decay
            decay *= learning_rate / self.learning_rate if self.adamc_weight_decay else 1
            clip = self.max_grad_norm
            tx = optax.chain(
                optax.clip_by_global_norm(clip) if clip else optax.identity(),
                hh.with_paced_head(optax.chain(adam, optax.scale(learning_rate)), learning_rate),
                optax.add_decayed_weights(-decay, self.build_weight_decay_mask()),
            )
            if self.skip_bad_steps:
                tx = SkipStepConfig.from_bool_int_or_config(self.skip_bad_steps).wrap(tx)
            return tx

        # Levanter logs the learning rate from this wrapper's state.
        return optax.inject_hyperparams(optimizer)(self.lr_scheduler(num_train_steps))


def _check_against_adam(config: LlamaConfig) -> None:
    """With no gradient for the head, all that moves it is decay, so every update is Adam's."""
    model = config.build(haliax.Axis("vocab", 256), key=jax.random.key(0))
    head = "token_embeddings" if config.tie_word_embeddings else "lm_head"
    grads = jax.tree.map_with_path(lambda at, x: x * (head not in jax.tree_util.keystr(at)), model)
    found = []
    for kind in (AdamConfig, PacedAdamConfig):
        tx = kind(learning_rate=RATE, warmup=1).build(3)
        state, update = tx.init(model), jax.jit(tx.update)
        for _ in range(3):
            updates, state = update(grads, state, model)
        found.append(jax.tree.leaves(updates))
    for adams, ours in zip(*found, strict=True):
        np.testing.assert_allclose(ours, adams, rtol=1e-5, atol=1e-8)


def main(case: str) -> None:
    watch = Watch("token_embeddings" if case == "tied" else "lm_head", 0, decay=0.1 * RATE)
    examples = ListAsyncDataset([GrugLmExample.causal(jnp.asarray(x)) for x in text(64)[:512]])
    build, log, history = PacedAdamConfig.build, levanter.tracker.log, defaultdict(list)

    def logged(metrics: dict[str, float], *args: object, **options: object) -> None:
        for name in metrics.keys() & {"train/loss", "optim/learning_rate"}:
            history[name].append(float(metrics[name]))
        log(metrics, *args, **options)

    out = tempfile.mkdtemp()  # Levanter still logs there as Python exits.
    with (
        mock.patch.object(PacedAdamConfig, "build", lambda *args: watch.around(build(*args))),
        mock.patch.object(levanter.tracker, "log", logged),
    ):
        config = train_lm.TrainLmConfig(
            data=LmDataConfig(
                tokenizer="passthrough",
                vocab_size=256,
                components={"text": DirectDatasetComponent(datasets={"train": examples})},
            ),
            model=LlamaConfig(
                max_seq_len=64,
                hidden_dim=WIDTH,
                intermediate_dim=128,
                num_layers=2,
                num_heads=2,
                num_kv_heads=2,
                tie_word_embeddings=case == "tied",
                reference_checkpoint=None,  # Or it downloads Llama 2's tokenizer.
            ),
            trainer=TrainerConfig(
                num_train_steps=STEPS,
                train_batch_size=8,
                require_accelerator=False,
                tracker=levanter.tracker.NoopConfig(),
                distributed=DistributedConfig(initialize_jax_distributed=False),
                checkpointer=CheckpointerConfig(base_path=out),
                log_dir=Path(out),
            ),
            optimizer=PacedAdamConfig(learning_rate=RATE, skip_bad_steps=True),
        )
        train_lm.main(config)
    title = f"Levanter {version('marin-levanter')}, {case}"
    assert watch.report(title, history["train/loss"], RATE, WIDTH) > 0.5
    assert history["optim/learning_rate"][-1] < RATE / 5 < max(history["optim/learning_rate"])
    _check_against_adam(config.model)


if __name__ == "__main__":
    main(sys.argv[1])
