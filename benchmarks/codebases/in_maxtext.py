"""python -m benchmarks.codebases.in_maxtext untied|tied|muon|frozen|spike

It needs `pip install 'maxtext[tpu]==0.2.7' 'jax<0.12.2' .` on Python 3.12. Away from Google Cloud,
set the variables that benchmarks/tpu.py names.
"""

import json
import re
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import maxtext
import optax
from maxtext.optimizers import optimizers
from maxtext.trainers.pre_train import train

import hilbert_head as hh
from benchmarks.codebases.watch import Watch

RATE, WIDTH, STEPS, SPIKE = 0.01, 64, 20, 12


def paced_head(
    base_opt: optax.GradientTransformation, config: Any, schedule: optax.ScalarOrSchedule
) -> optax.GradientTransformation:
    tied = config.logits_via_embedding
    head = "token_embedder/embedding" if tied else "decoder/logits_dense/kernel"
    exempt = config.opt_type == "sgd" or any(re.search(x, head) for x in config.adamw_mask)
    weight_decay = 0.0 if exempt else config.adam_weight_decay
    return hh.with_paced_head(base_opt, schedule, head=head, weight_decay=weight_decay)


CASES = {
    "untied": [],
    "tied": ["logits_via_embedding=true"],
    "muon": ["opt_type=muon"],
    "frozen": ["trainable_parameters_mask=['.*mlp.*', '.*token_embedder.*']"],
    "spike": ["skip_step_on_spikes=true", "skip_step_interval=8"],
}


def main(case: str) -> None:
    name, axis = ("token_embedder", 0) if case == "tied" else ("logits_dense", 1)
    watch = Watch(name, axis, decay=0.1 * RATE)
    build, freeze = optimizers.get_optimizer, optimizers.apply_trainable_parameters_mask

    def edited(config: Any, schedule: Any, *args: Any, **options: Any) -> Any:
        """`get_optimizer` with the recipe's line before its freezing mask."""
        schedule = RATE if case == "spike" else schedule  # Some of its callers pass a number.
        with mock.patch.object(
            optimizers,
            "apply_trainable_parameters_mask",
            lambda base_opt, config: freeze(paced_head(base_opt, config, schedule), config),
        ):
            tx = build(config, schedule, *args, **options)

        def spiked(grads: Any, state: Any, params: Any, loss: jax.Array, **extra: Any) -> Any:
            loss = jnp.where(state["count"] == SPIKE, 1e3, loss)
            return tx.update(grads, state, params, loss=loss, **extra)

        return watch.around(type(tx)(tx.init, spiked) if case == "spike" else tx)

    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(optimizers, "get_optimizer", edited),
    ):
        flags = f"""run_name=a base_output_directory={out} metrics_file={out}/metrics hardware=cpu
            skip_jax_distributed_system=true enable_checkpointing=false enable_tensorboard=false
            dataset_type=synthetic attention=dot_product dtype=float32 steps={STEPS}
            learning_rate={RATE} per_device_batch_size=8 max_target_length=64 vocab_size=1024
            base_emb_dim={WIDTH} base_mlp_dim=128 base_num_decoder_layers=2 head_dim=32
            base_num_query_heads=2 base_num_kv_heads=2"""
        base = Path(maxtext.__file__).parent / "configs" / "base.yml"
        train.main(["train", str(base), *flags.split(), *CASES[case]])
        lines = Path(out, "metrics").read_text().splitlines()
    losses = [json.loads(line)["learning/loss"] for line in lines]
    share = watch.report(f"MaxText {version('maxtext')}, {case}", losses, RATE, WIDTH)
    assert share == 0 if case == "frozen" else share > 0.5
    assert case != "spike" or (watch.diameters[SPIKE] == 0 < watch.diameters[SPIKE + 1])


if __name__ == "__main__":
    main(sys.argv[1])
