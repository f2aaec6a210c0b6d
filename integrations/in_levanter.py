"""python -m integrations.in_levanter untied|tied|masked|unmasked|refusals lean|paced

It needs `pip install marin-levanter==0.2.227.dev40316220070 .` on Python 3.12.
"""

import sys
import tempfile
import unittest
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import equinox as eqx
import haliax
import jax
import jax.numpy as jnp
import levanter.tracker
import numpy as np
from levanter.checkpoint import CheckpointerConfig
from levanter.data.dataset import ListAsyncDataset
from levanter.data.text.datasets import DirectDatasetComponent, LmDataConfig
from levanter.data.text.examples import GrugLmExample
from levanter.distributed import DistributedConfig
from levanter.main import train_lm
from levanter.models.llama import LlamaConfig
from levanter.optim.clip_update_norm import ClipUpdateNormConfig
from levanter.optim.config import AdamConfig
from levanter.trainer import TrainerConfig
from levanter.trainer_state import TrainerState

from integrations.recipes import recipe
from integrations.replay import Found, Replay
from integrations.watch import Watch, text

RATE, WIDTH, STEPS, SPIKE = 0.01, 64, 30, 15
# Each case's options, whether the model is tied, and whether its head should decay.
CASES: dict[str, tuple[dict[str, Any], bool, bool]] = {
    "untied": ({"skip_bad_steps": 20}, False, True),
    "tied": ({"skip_bad_steps": 20}, True, False),
    "masked": ({"weight_decay_modules": ".*mlp.*", "cycles": 2, "rewarmup": 3}, False, False),
    "unmasked": ({"default_weight_decay_mask": False, "nesterov": True}, True, True),
}


def _model(tied: bool) -> LlamaConfig:
    return LlamaConfig(
        max_seq_len=64,
        hidden_dim=WIDTH,
        intermediate_dim=128,
        num_layers=2,
        num_heads=2,
        num_kv_heads=2,
        tie_word_embeddings=tied,
        reference_checkpoint=None,  # Or it downloads Llama 2's tokenizer.
    )


def train(optimizer: AdamConfig, tied: bool, out: str, **options: Any) -> dict[str, list[float]]:
    """Runs Levanter's `train_lm`, and returns what it logged."""
    examples = ListAsyncDataset([GrugLmExample.causal(jnp.asarray(x)) for x in text(64)[:512]])
    history = defaultdict(dict)

    def logged(_: object, metrics: dict[str, float], step: Any, **options: object) -> None:
        for key in metrics.keys() & {"train/loss", "optim/learning_rate"}:
            history[key][int(step)] = float(metrics[key])

    data = {"text": DirectDatasetComponent(datasets={"train": examples})}
    config = train_lm.TrainLmConfig(
        data=LmDataConfig(tokenizer="passthrough", vocab_size=256, components=data),
        model=_model(tied),
        trainer=TrainerConfig(
            train_batch_size=8,
            require_accelerator=False,
            tracker=levanter.tracker.NoopConfig(),
            distributed=DistributedConfig(initialize_jax_distributed=False),
            checkpointer=CheckpointerConfig(base_path=out),
            log_dir=Path(out),
            **options,
        ),
        optimizer=optimizer,
    )
    with mock.patch.object(levanter.tracker.NoopTracker, "log", logged):
        train_lm.main(config)
    return {key: list(by_step.values()) for key, by_step in history.items()}


def main(ours: type[AdamConfig], case: str, rule: str) -> None:
    options, tied, decays = CASES[case]
    options = options | {"learning_rate": RATE, "warmup": 3}
    skipped = [SPIKE] if "skip_bad_steps" in options else []
    name, build = "token_embeddings" if tied else "lm_head", ours.build
    watch, replay = (
        Watch(name, 0, rule, decay=0.1 * RATE * decays),
        Replay(name, 0, rule, tied=tied),
    )

    def spike(grads: Any, state: Any, extra: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Only a norm that counts the head can show this spike."""
        return replay.scale_head(grads, jnp.where(state.count == SPIKE, 1e3, 1)), extra

    def watched(*args: Any) -> Any:
        return watch.around(replay.around(build(*args), spike if skipped else None))

    with mock.patch.object(ours, "build", watched):
        out = tempfile.mkdtemp()  # Levanter still logs there as Python exits.
        history = train(ours(**options), tied, out, num_train_steps=STEPS)
    title = f"Levanter {version('marin-levanter')}, {case}"
    watch.report(title, history["train/loss"], RATE, WIDTH)
    stock = AdamConfig(**options)
    rates = [stock.lr_scheduler(STEPS)(i) for i in range(STEPS)]
    np.testing.assert_allclose(history["optim/learning_rate"], rates, rtol=1e-5)
    found = replay.check(stock.build(STEPS), rates, stock.max_grad_norm)
    assert found == Found(decays, frozen=False, skipped=skipped)


def refusals(ours: type[AdamConfig]) -> None:
    raises = unittest.TestCase().assertRaisesRegex
    unsupported = {"adamc_weight_decay": True, "update_rms_clipping": 1.0}
    for option, value in (unsupported | {"clip_update_norm": ClipUpdateNormConfig()}).items():
        with raises(ValueError, "_adam supports neither"):
            ours(**{option: value}).build(STEPS)
    for tied in (False, True):
        key = jax.random.key(0)
        model = _model(tied).build(haliax.Axis("vocab", 256), key=key)
        trainable = jax.tree.map(lambda _: True, model, is_leaf=haliax.is_named_array)
        trainable = eqx.tree_at(lambda x: x.get_lm_head(), trainable, False)
        with raises(ValueError, "keep (your plain optimizer|optax.adamw)"):
            TrainerState.init(ours().build(STEPS), model, key=key, is_trainable=trainable)
    print("RESULT AdamC, the clipping of updates and a frozen head are refused")


if __name__ == "__main__":
    case, rule = sys.argv[1:]
    config = recipe("Levanter", rule)[f"{rule.title()}AdamConfig"]
    refusals(config) if case == "refusals" else main(config, case, rule)
