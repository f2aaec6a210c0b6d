"""python -m integrations.in_maxtext CASE lean|paced

The cases are in `CASES`, and `lean` takes those with AdamW and a head that trains. It needs Python
3.12, `pip install maxtext==0.2.7 'jax<0.12.2' .`, and the packages of MaxText's `tpu` extra, of
which libtpu is not used.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import jax.numpy as jnp
import maxtext
import numpy as np
import optax
from maxtext.optimizers import optimizers
from maxtext.trainers.pre_train import train as pre_train

from integrations.recipes import edited
from integrations.replay import Found, Replay
from integrations.watch import Watch

RATE, WIDTH, STEPS, SPIKE, MAX_NORM = 0.01, 32, 20, 12, 0.5
TIED = "logits_via_embedding=true"
SKIP = "skip_step_on_spikes=true skip_step_interval=16"
MASK = "adamw_mask=['.*embedding.*','.*norm.*']"
# Each case's flags, and what MaxText's own optimizer should do to the head.
CASES = {
    "untied": (f"{MASK} {SKIP}", Found(decays=True, frozen=False, skipped=[SPIKE])),
    "tied": (f"{TIED} {SKIP}", Found(True, False, [SPIKE])),
    "tied_masked": (f"{TIED} {MASK}", Found(False, False, [])),
    "pax_masked": ("opt_type=adam_pax adamw_mask=['logits_dense']", Found(False, False, [])),
    "muon": ("opt_type=muon adamw_mask=['logits_dense']", Found(True, False, [])),
    "maxtext_muon": ("opt_type=muon muon_type=maxtext_muon", Found(True, False, [])),
    "frozen": ("trainable_parameters_mask=['mlp','token_embedder']", Found(False, True, [])),
    "head_only": (
        f"trainable_parameters_mask=['logits_dense'] {SKIP}",
        Found(True, False, [SPIKE]),
    ),
}


def train(get_optimizer: Callable[..., Any], out: str, flags: str) -> dict[str, list[float]]:
    """Runs MaxText's pretraining loop, and returns what it logged."""
    flags = f"""run_name=a base_output_directory={out} metrics_file={out}/metrics hardware=cpu
        skip_jax_distributed_system=true enable_tensorboard=false dataset_type=synthetic
        attention=dot_product dtype=float32 learning_rate={RATE} per_device_batch_size=8
        gradient_clipping_threshold={MAX_NORM} max_target_length=64 vocab_size=1024
        base_emb_dim={WIDTH} base_mlp_dim=128 base_num_decoder_layers=2 head_dim=32
        base_num_query_heads=2 base_num_kv_heads=2 {flags}"""
    base = Path(maxtext.__file__).parent / "configs" / "base.yml"
    with mock.patch.object(optimizers, "get_optimizer", get_optimizer):
        pre_train.main(["train", str(base), *flags.split()])
    rows = [json.loads(line) for line in Path(out, "metrics").read_text().splitlines()]
    return {key: [row.get(key) for row in rows] for key in rows[-1]}


def _spike(grads: Any, state: Any, extra: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return grads, extra | {"loss": jnp.where(state["count"] == SPIKE, 1e3, extra["loss"])}


def main(case: str, rule: str) -> None:
    flags, wanted = CASES[case]
    name, axis = ("token_embedder", 0) if TIED in flags else ("logits_dense", 1)
    watch = Watch(name, axis, rule, decay=0.1 * RATE * wanted.decays)
    replay = Replay(name, axis, rule, tied=TIED in flags)
    build, stock = optimizers.get_optimizer, []

    def watched(*args: Any, **options: Any) -> optax.GradientTransformation:
        stock.append(build(*args, **options))
        tx = edited(build, "MaxText 0", rule)(*args, **options)
        return watch.around(replay.around(tx, _spike if wanted.skipped else None))

    with tempfile.TemporaryDirectory() as out:
        history = train(watched, out, f"enable_checkpointing=false steps={STEPS} {flags}")
    title = f"MaxText {version('maxtext')}, {case}"
    watch.report(title, history["learning/loss"], RATE, WIDTH, frozen=wanted.frozen)
    rates = history["learning/current_learning_rate"]
    if wanted.skipped:  # MaxText's own optimizer then runs one step behind the rate that it logs.
        rates = rates[: SPIKE + 1] + rates[SPIKE:-1]
        assert np.flatnonzero(history["optim/step_skipped"]).tolist() == wanted.skipped
    assert replay.check(stock[-1], rates, MAX_NORM) == wanted
    # The trainer clips before it calls the optimizer.
    norms = [optax.tree.norm(step.grads) for step in replay.steps]
    np.testing.assert_allclose(norms, np.minimum(history["learning/raw_grad_norm"], MAX_NORM), 1e-4)


if __name__ == "__main__":
    main(*sys.argv[1:])
