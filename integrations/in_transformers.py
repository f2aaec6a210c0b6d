"""python -m integrations.in_transformers

Hugging Face's Linen models: GPT-2, which is tied, and Llama, which is not. Version 5 has none, so
it needs `pip install transformers==4.57.1 flax==0.11.2 jax==0.7.2 .`.
"""

from typing import Any

import jax
import optax
import transformers

import hilbert_head as hh
from integrations.replay import Found, Replay
from integrations.watch import Watch, text

RATE, DECAY, WIDTH, STEPS = 0.01, 0.5, 64, 40


def train(model: Any, name: str, axis: int, rule: str) -> None:
    schedule = optax.warmup_cosine_decay_schedule(RATE / 5, RATE, 4, STEPS)
    watch = Watch(name, axis, rule, decay=DECAY * RATE)
    replay = Replay(name, axis, rule, tied=model.config.tie_word_embeddings)
    clip, adamw = optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=DECAY)
    ours = {
        "lean": hh.lean_adamw(schedule, weight_decay=DECAY),
        "paced": hh.with_paced_head(adamw, schedule, weight_decay=DECAY),
    }
    tx = watch.around(replay.around(optax.chain(clip, ours[rule])))

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        logits = model(batch[:, :-1], params=params).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @jax.jit
    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params, state, losses = model.params, tx.init(model.params), []
    for batch in text(65)[: 8 * STEPS].reshape(STEPS, 8, -1):
        params, state, value = step(params, state, batch)
        losses.append(float(value))
    title = f"transformers {transformers.__version__}, {type(model).__name__}"
    watch.report(title, losses, RATE, WIDTH)
    found = replay.check(optax.chain(clip, adamw), [schedule(i) for i in range(STEPS)], 1.0)
    assert found == Found(decays=True, frozen=False, skipped=[])


if __name__ == "__main__":
    size = {"vocab_size": 256, "hidden_size": WIDTH, "num_hidden_layers": 2}
    size |= {"num_attention_heads": 2, "max_position_embeddings": 64}
    llama = transformers.LlamaConfig(**size, intermediate_size=128)
    for rule in ("lean", "paced"):
        train(transformers.FlaxGPT2LMHeadModel(transformers.GPT2Config(**size)), "wte", 0, rule)
        train(transformers.FlaxLlamaForCausalLM(llama), "lm_head", 1, rule)
