"""python -m integrations.in_tunix [gemma|qwen sft|dpo|subclass plain|skip|frozen [paced|lean]]

Each case trains a small random model on a 2 × 2 mesh, with gradient accumulation and clipping, and
then again with a stop and a resume half way. With no arguments it runs `CASES`. It needs Python
3.12 and `pip install google-tunix==0.1.8 jax==0.11.0 flax==0.12.8 .`.
"""

import functools
import sys
import tempfile
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tunix.models.gemma3 import model as gemma3
from tunix.models.qwen3 import model as qwen3
from tunix.sft import peft_trainer, utils
from tunix.sft.dpo import dpo_trainer

from integrations.recipes import recipe
from integrations.replay import Found, Replay
from integrations.watch import Watch, text

LR, DECAY, MAX_NORM, WIDTH, STEPS, MICRO_BATCHES, SPIKE = 0.003, 1.0, 0.5, 64, 20, 2, 6
CASES = [
    *((model, "sft", "skip") for model in ("gemma", "qwen")),
    *((model, "dpo", "plain") for model in ("gemma", "qwen")),
    ("qwen", "sft", "frozen"),
    ("qwen", "subclass", "plain"),
    *((model, "sft", "skip", "lean") for model in ("gemma", "qwen")),
    ("qwen", "dpo", "plain", "lean"),
]


def _wrapped(tx: optax.GradientTransformation, form: str) -> optax.GradientTransformation:
    """What goes around the recipe, and around `optax.adamw` in the same way."""

    def labels(params: Any) -> Any:
        """Tunix cannot shard a state that is masked inside NNX's boxes, so these have none."""
        return jax.tree.map_with_path(
            lambda at, _: "frozen" if "lm_head" in jax.tree_util.keystr(at) else "trained",
            nnx.as_pure(params),
        )

    if form == "frozen":
        tx = optax.partition({"trained": tx, "frozen": optax.set_to_zero()}, labels)
    tx = optax.chain(optax.clip_by_global_norm(MAX_NORM), tx)
    return optax.apply_if_finite(tx, 3) if form == "skip" else tx


def _model(name: str) -> nnx.Module:
    size = {"num_layers": 2, "embed_dim": WIDTH, "hidden_dim": 128, "head_dim": 16}
    size |= {"num_heads": 4, "num_kv_heads": 2, "param_dtype": jnp.float32}
    if name == "gemma":
        config = gemma3.ModelConfig(num_embed=256, sliding_window_size=32, **size)
        return gemma3.Gemma3(config, rngs=nnx.Rngs(0))
    config = qwen3.ModelConfig(vocab_size=256, rope_theta=10_000, norm_eps=1e-6, **size)
    return qwen3.Qwen3(config, rngs=nnx.Rngs(0))


def _head(model: Any) -> jax.Array:
    return (
        model.lm_head.w[...] if hasattr(model, "lm_head") else model.embedder.input_embedding[...]
    )


def _batches(task: str) -> list[Any]:
    rows = text(32)[: 8 * STEPS * MICRO_BATCHES].reshape(-1, 8, 32)
    mask = np.ones((8, 16), np.int32)
    if task != "dpo":
        return [{"input_tokens": x, "input_mask": np.ones_like(x, bool)} for x in rows]
    # The chosen answer is the text's own continuation, and the rejected one is it in capitals.
    upper = np.frombuffer(rows.astype(np.uint8).tobytes().upper(), np.uint8).reshape(rows.shape)
    return [
        dpo_trainer.TrainingInput(x[:, :16], mask, x[:, 16:], mask, y[:, 16:].astype(x.dtype), mask)
        for x, y in zip(rows, upper, strict=True)
    ]


def _with_positions(batch: dict[str, Any]) -> dict[str, Any]:
    positions = utils.build_positions_from_mask(batch["input_mask"])
    attention = utils.make_causal_attn_mask(batch["input_mask"])
    return batch | {"positions": positions, "attention_mask": attention}


class OwnOptimizer(peft_trainer.PeftTrainer):
    """Users' subclasses may build the optimizer themselves, where no code of Tunix's is calling."""

    def __init__(self, model: nnx.Module, tx: Any, config: Any) -> None:
        super().__init__(model, tx, config)
        restored, self.optimizer = self.optimizer, nnx.Optimizer(model, tx, wrt=nnx.Param)
        nnx.update(self.optimizer, nnx.state(restored))


def _trainer(name: str, task: str, tx: Any, steps: int, folder: str | None = None) -> Any:
    options = {"eval_every_n_steps": 1000, "gradient_accumulation_steps": MICRO_BATCHES}
    options |= {"max_steps": steps, "checkpoint_root_directory": folder}
    if task != "dpo":
        kind = OwnOptimizer if task == "subclass" else peft_trainer.PeftTrainer
        trainer = kind(_model(name), tx, peft_trainer.TrainingConfig(**options))
        trainer.with_gen_model_input_fn(_with_positions)
    else:
        config = dpo_trainer.DPOTrainingConfig(**options)
        trainer = dpo_trainer.DPOTrainer(_model(name), _model(name), tx, config)
    return trainer


def _arrays(*nodes: Any) -> list[np.ndarray]:
    return [np.array(x) for x in jax.tree.leaves(nnx.state(nodes))]


def _check_sharding(state: Any, head: jax.Array, lean: bool) -> None:
    if lean:  # Its state need not be split, as long as none of it is nearly as large as the head.
        assert optax.tree.size(optax.tree.get(state, "LeanState")) < head.size / 4
        return
    (debt,) = jax.tree.leaves(optax.tree.get(state, "debt"))
    assert debt.sharding.is_equivalent_to(head.sharding, 2)
    assert debt.addressable_shards[0].data.size == debt.size // 4


def main(name: str, task: str, form: str, rule: str = "paced") -> None:
    schedule = optax.cosine_decay_schedule(LR, STEPS, 0.1)
    tx = _wrapped(recipe("Tunix", rule)["optimizer"](schedule, DECAY), form)
    head = ("input_embedding", 0) if name == "gemma" else ("lm_head", 1)
    wanted = Found(form != "frozen", form == "frozen", [SPIKE] if form == "skip" else [])
    watch, replay = Watch(*head, rule, decay=DECAY * LR), Replay(*head, rule, tied=name == "gemma")

    def spoil(grads: Any, state: Any, extra: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        now = state.inner_state[1].count + state.total_notfinite == SPIKE
        return replay.scale_head(grads, jnp.where(now, jnp.nan, 1)), extra

    tx = watch.around(replay.around(tx, spoil if wanted.skipped else None))
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)
    with mesh, jax.set_mesh(mesh), tempfile.TemporaryDirectory() as folder:
        trainer = functools.partial(_trainer, name, task, tx)
        (whole := trainer(STEPS)).train(_batches(task))
        jax.effects_barrier()
        unbroken = list(replay.steps)
        (half := trainer(STEPS // 2, folder)).train(_batches(task))
        resumed = trainer(STEPS, folder)
        np.testing.assert_equal(*(_arrays(x.model, x.optimizer) for x in (half, resumed)))
        resumed.train(_batches(task))

    history = functools.partial(whole.metrics_logger.get_metric_history, "", mode="train")
    title = f"Tunix {version('google-tunix')}, {name} {task} {form}"
    watch.report(title, history("loss").tolist(), LR, WIDTH, frozen=wanted.frozen)
    # A skipped step does not advance the schedule.
    rates = [schedule(i - sum(i >= x for x in wanted.skipped)) for i in range(STEPS)]
    # Tunix logs a step's metrics after the next step, so with that step's learning rate.
    np.testing.assert_allclose(history("learning_rate")[:-1], rates[1:], rtol=1e-5)
    replay.steps = unbroken
    stock = _wrapped(optax.adamw(schedule, weight_decay=DECAY), form)
    assert replay.check(stock, rates, MAX_NORM) == wanted
    assert len(resumed.metrics_logger.get_metric_history("", "loss", "train")) == STEPS // 2
    # The state came back bit for bit. But on a mesh Tunix compiles a run's first step apart from
    # the later ones, which then rounds differently, with plain AdamW too.
    pairs = zip(_arrays(whole.model), _arrays(resumed.model), strict=True)
    gap = max(np.abs(a - b).max() for a, b in pairs)
    print(f"RESULT {title}: the resumed run's weights differ by at most {gap:.1e}")
    assert gap < LR / 1000
    for run in () if wanted.frozen else (whole, resumed):
        _check_sharding(nnx.as_pure(run.optimizer.opt_state), _head(run.model), rule == "lean")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    for case in [sys.argv[1:]] if sys.argv[1:] else CASES:
        main(*case)
