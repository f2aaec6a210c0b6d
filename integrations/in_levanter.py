"""python -m integrations.in_levanter untied|tied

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
import optax
from levanter.checkpoint import CheckpointerConfig
from levanter.data.dataset import ListAsyncDataset
from levanter.data.text.datasets import DirectDatasetComponent, LmDataConfig
from levanter.data.text.examples import GrugLmExample
from levanter.distributed import DistributedConfig
from levanter.main import train_lm
from levanter.models.llama import LlamaConfig
from levanter.optim.config import AdamConfig, OptimizerConfig
from levanter.trainer import TrainerConfig

import hilbert_head as hh
from integrations.watch import Watch, assert_like_unwrapped, text

RATE, WIDTH, STEPS = 0.01, 64, 30


@OptimizerConfig.register_subclass("paced_adam")
@dataclasses.dataclass(frozen=True)
class PacedAdamConfig(AdamConfig):
    def build(self, num_train_steps: int) -> optax.GradientTransformation:
        adam, schedule = super().build(num_train_steps), self.lr_scheduler(num_train_steps)
        # Levanter logs the learning rate from this wrapper's state.
        return optax.inject_hyperparams(hh.with_paced_head)(adam, schedule)


def main(case: str) -> None:
    name = "token_embeddings" if case == "tied" else "lm_head"
    watch = Watch(name, 0, decay=0.1 * RATE)
    examples = ListAsyncDataset([GrugLmExample.causal(jnp.asarray(x)) for x in text(64)[:512]])
    build, log, history = PacedAdamConfig.build, levanter.tracker.log, defaultdict(list)

    def logged(metrics: dict[str, float], *args: object, **options: object) -> None:
        for key in metrics.keys() & {"train/loss", "optim/learning_rate"}:
            history[key].append(float(metrics[key]))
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
    model = config.model.build(haliax.Axis("vocab", 256), key=jax.random.key(0))
    kinds = AdamConfig, PacedAdamConfig
    assert_like_unwrapped(*(x(learning_rate=RATE, warmup=1).build(3) for x in kinds), model, name)


if __name__ == "__main__":
    main(sys.argv[1])
