"""python -m integrations.in_maxtext untied|tied|pax|muon|frozen|spike

It needs Python 3.12, `pip install maxtext==0.2.7 'jax<0.12.2' .`, and the packages of MaxText's
`tpu` extra, of which libtpu is not used.
"""

import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import maxtext
from flax import nnx
from maxtext.optimizers import optimizers
from maxtext.trainers.pre_train import train

import hilbert_head as hh
from integrations.watch import Watch, assert_like_unwrapped

RATE, WIDTH, STEPS, SPIKE = 0.01, 64, 20, 12


CASES = {
    "untied": [],
    "tied": ["logits_via_embedding=true"],
    "pax": ["opt_type=adam_pax"],
    "muon": ["opt_type=muon"],
    "frozen": ["trainable_parameters_mask=['.*mlp.*', '.*token_embedder.*']"],
    "spike": ["skip_step_on_spikes=true", "skip_step_interval=8"],
}


def main(case: str) -> None:
    name, axis = ("token_embedder", 0) if case == "tied" else ("logits_dense", 1)
    watch = Watch(name, axis, decay=0.1 * RATE)
    build, freeze = optimizers.get_optimizer, optimizers.apply_trainable_parameters_mask
    pairs, shapes = [], []

    def edited(config: Any, schedule: Any, *args: Any, **options: Any) -> Any:
        """`get_optimizer` with the recipe's line before its freezing mask."""
        schedule = RATE if case == "spike" else schedule  # Some of its callers pass a number.
        with mock.patch.object(
            optimizers,
            "apply_trainable_parameters_mask",
            lambda base_opt, config: freeze(hh.with_paced_head(base_opt, schedule), config),
        ):
            tx = build(config, schedule, *args, **options)
        pairs.append((build(config, schedule, *args, **options), tx))

        def spiked(grads: Any, state: Any, params: Any, loss: jax.Array, **extra: Any) -> Any:
            loss = jnp.where(state["count"] == SPIKE, 1e3, loss)
            return tx.update(grads, state, params, loss=loss, **extra)

        def init(params: Any) -> Any:
            shapes.append(jax.eval_shape(lambda: params))
            return tx.init(params)

        return watch.around(type(tx)(init, spiked if case == "spike" else tx.update))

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
    assert_like_unwrapped(*pairs[-1], nnx.as_pure(shapes[-1]), name)


if __name__ == "__main__":
    main(sys.argv[1])
