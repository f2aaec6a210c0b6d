"""python -m integrations.in_maxtext_rl untied|tied|bfloat16 lean|paced

MaxText builds the models, the optimizer, and Tunix's cluster and GRPO learner, which then trains.
The rollouts are simulated, because MaxText samples with vLLM on a TPU. It needs Python 3.12,
`pip install maxtext==0.2.7 google-tunix==0.1.8 jax==0.11.0 flax==0.12.8 .`, and the packages of
MaxText's `tpu` extra, in any version and without libtpu.
"""

import functools
import multiprocessing.pool  # noqa: F401  MaxText uses it without importing it.
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import maxtext
import numpy as np
import optax
from maxtext.configs import types
from maxtext.trainers.post_train.rl import utils_rl
from maxtext.utils import model_creation_utils
from tunix.rl.rollout import mock_rollout

import hilbert_head as hh
from integrations.recipes import edited
from integrations.replay import Found, Replay
from integrations.watch import Watch

RATE, WIDTH, STEPS, MAX_NORM = 0.01, 64, 20, 0.1


class Letters:
    """A tokenizer with a token for each character."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode()

    def pad_id(self) -> int:
        return 0

    def bos_id(self) -> int:
        return 1

    def eos_id(self) -> int:
        return 2


class RandomWords(mock_rollout.MockRollout):
    def __init__(self, **options: Any) -> None:
        super().__init__(
            vocab_size=256, eos_id=2, min_generation_time=0, max_generation_time=0, **options
        )
        self._rng.seed(0)


def reward(completions: list[str], **_: Any) -> list[float]:
    return [float(x.count("t")) for x in completions]


def train(get_optimizer: Callable[..., Any], out: str, flags: str) -> tuple[Any, Any]:
    """Runs the learner that `train_rl` builds, and returns its cluster and the config."""
    vllm = "maxtext.integration.vllm.maxtext_vllm_"
    sys.modules[vllm + "adapter"] = mock.Mock()
    sys.modules[vllm + "rollout"] = mock.Mock(MaxTextVllmRollout=RandomWords)
    from maxtext.trainers.post_train.rl import train_rl

    flags = f"""run_name=a base_output_directory={out} hardware=cpu model_name=qwen3-0.6b
        override_model_config=true convert_checkpoint_if_possible=false use_pathways=false
        enable_tensorboard=false remat_policy=full dtype=float32
        batch_size=4 num_batches={STEPS} max_prefill_predict_length=8 max_target_length=32
        vocab_size=256 base_emb_dim={WIDTH} base_mlp_dim=128 base_num_decoder_layers=2
        head_dim=32 base_num_query_heads=2 base_num_kv_heads=2 {flags}"""
    base = Path(maxtext.__file__).parent / "configs" / "post_train" / "rl.yml"
    config, sampler, *devices = model_creation_utils.setup_configs_and_devices(
        ["train_rl", str(base), *flags.split()], config_class=types.RLConfig
    )
    reference, reference_mesh, actor, actor_mesh, rollout_mesh = (
        model_creation_utils.create_models_and_meshes(config, sampler, *devices, tokenizer_pad_id=0)
    )
    with (
        mock.patch.object(utils_rl, "get_optimizer", get_optimizer),
        mock.patch.object(train_rl, "build_reward_fns", lambda *_: [reward]),
    ):
        cluster, learner, *_ = train_rl.create_rl_components(
            config, sampler, devices[1], actor, actor_mesh, reference, reference_mesh, rollout_mesh,
            Letters(),
        )  # fmt: skip
    learner.train([{"prompts": np.array(["say"] * 4)} for _ in range(STEPS)])
    return cluster, config


def _check_bfloat16(replay: Replay, rates: list[float]) -> None:
    """Most updates are below bfloat16's spacing, so only their sum over a run can be compared."""
    assert replay.head(replay.steps[0].params).dtype == jnp.bfloat16
    steps = optax.tree.cast([(x.grads, x.params) for x in replay.steps], jnp.float32)
    alone = getattr(hh, replay.rule)(lambda i: jnp.array(rates)[i], weight_decay=0.1, vocab_axis=1)
    start, end = (replay.head(steps[i][1]) for i in (0, -1))
    state, wanted = alone.init(start), 0
    for grads, params in steps[:-1]:
        factor = min(1, MAX_NORM / optax.tree.norm(grads))
        update, state = alone.update(factor * replay.head(grads), state, replay.head(params))
        wanted += update
    kept = np.vdot(end - start, wanted) / np.vdot(wanted, wanted)
    print(f"RESULT a bfloat16 head moved {kept:.3f} times as far as a float32 one would have")
    assert abs(kept - 1) < 0.05


def main(case: str, rule: str) -> None:
    tied = case == "tied"
    name, axis = ("token_embedder", 0) if tied else ("logits_dense", 1)
    watch, replay = Watch(name, axis, rule, decay=0.1 * RATE), Replay(name, axis, rule, tied=tied)
    stock, recipe = utils_rl.get_optimizer, edited(utils_rl.get_optimizer, "MaxText's RL", rule)
    flags = f"enable_checkpointing=false logits_via_embedding={tied} "
    flags += (
        "learning_rate=1e-4" if case == "bfloat16" else f"learning_rate={RATE} weight_dtype=float32"
    )
    with tempfile.TemporaryDirectory() as out:
        cluster, config = train(lambda x: watch.around(replay.around(recipe(x))), out, flags)
    jax.effects_barrier()
    history = functools.partial(cluster.actor_trainer.metrics_logger.get_metric_history, "actor")
    # The warmup starts at 0, and Tunix logs each step with the next one's learning rate.
    rates = [0.0, *map(float, history("learning_rate", "train")[:-1])]
    if case == "bfloat16":
        return _check_bfloat16(replay, rates)
    loss = history("loss", "train")[STEPS // 2 :].mean()
    share = watch.share(RATE, WIDTH)
    print(
        f"RESULT MaxText {version('maxtext')}, RL, {case}, {rule}, JAX {jax.__version__}: "
        f"mean loss {loss:.2f} in the second half, largest update {share:.3f} of the bound"
    )
    assert loss < -0.1, "GRPO's loss starts at 0, and did not fall."
    assert replay.check(stock(config), rates, MAX_NORM) == Found(True, False, [])


if __name__ == "__main__":
    main(*sys.argv[1:])
