"""The peak memory of a whole training step, as XLA plans it for an H100. Nothing is run.

It needs the venv that `benchmarks.gpu` describes. Each step has global clipping, donated parameters
and state, float32 for whatever is trained, and bfloat16 for the arithmetic and for frozen weights.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hilbert_head as hh
from benchmarks.gpu import devices
from benchmarks.harness import table

Tree = dict[str, Any]
_RANK = 16  # Of LoRA.
# Tokens in a step. With few, the peak is in the optimizer, and with many, in the backward pass.
BATCHES = 512, 2048, 8192


class Sizes(NamedTuple):
    vocabulary: int
    width: int
    layers: int
    mlp: int
    lora: bool  # With it the head is untied. Without it the head is tied, and everything trains.


MODELS = {
    "Tied, at Gemma 3 270M's sizes": Sizes(262144, 640, 18, 2048, lora=False),
    "LoRA and the head, at Llama 3 8B's sizes": Sizes(128256, 4096, 32, 14336, lora=True),
}
OPTIMIZERS = {
    "`optax.adamw`": optax.adamw(1e-4),
    "`with_paced_head`": hh.with_paced_head(optax.adamw(1e-4), 1e-4, weight_decay=1e-4),
    "`lean_adamw`": hh.lean_adamw(1e-4),
}


def _shapes(sizes: Sizes) -> tuple[Tree, Tree]:
    """Those of the trained weights, and of the frozen ones."""
    tokens, width, layers, mlp, lora = sizes
    model = {"embed/embedding": (tokens, width), "layers/mlp/down": (layers, mlp, width)}
    model |= {f"layers/mlp/{x}": (layers, width, mlp) for x in ("gate", "up")}
    model |= {f"layers/attention/{x}": (layers, width, width) for x in "qkvo"}
    if not lora:
        return model, {}
    adapters = {f"layers/attention/{x}/lora_a": (layers, width, _RANK) for x in "qv"}
    adapters |= {f"layers/attention/{x}/lora_b": (layers, _RANK, width) for x in "qv"}
    return adapters | {"lm_head/kernel": (width, tokens)}, model


def _normed(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


@jax.checkpoint
def _layer(x: Array, weights: Tree) -> tuple[Array, None]:
    def linear(x: Array, name: str) -> Array:
        y = x @ weights[name].astype(x.dtype)
        a, b = (weights.get(f"{name}/lora_{part}") for part in "ab")
        return y if a is None else y + x @ a.astype(x.dtype) @ b.astype(x.dtype)

    q, k, v = (linear(_normed(x), f"attention/{name}").reshape(len(x), -1, 64) for name in "qkv")
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    x += linear(attended, "attention/o")
    gate, up = (linear(_normed(x), f"mlp/{name}") for name in ("gate", "up"))
    return x + linear(jax.nn.silu(gate) * up, "mlp/down"), None


def _loss(trained: Tree, frozen: Tree, tokens: Array) -> Array:
    weights = trained | frozen
    layers = {k.removeprefix("layers/"): x for k, x in weights.items() if k.startswith("layers/")}
    x = weights["embed/embedding"][tokens[:-1]].astype(jnp.bfloat16)
    x = _normed(jax.lax.scan(_layer, x, layers)[0])
    head = weights.get("lm_head/kernel", weights["embed/embedding"].T)
    logits = (x @ head.astype(x.dtype)).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


def peak(sizes: Sizes, batch: int, tx: optax.GradientTransformation) -> int:
    """In bytes: the arguments, the results that do not take their place, and the temporaries."""
    tx = optax.chain(optax.clip_by_global_norm(1.0), tx)
    where = NamedSharding(Mesh(devices("H100", 1), "x"), P())

    def placed(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=where)

    def step(trained: Tree, state: Any, frozen: Tree, tokens: Array) -> tuple[Tree, Any]:
        updates, state = tx.update(jax.grad(_loss)(trained, frozen, tokens), state, trained)
        return optax.apply_updates(trained, updates), state

    trained, frozen = (
        {name: placed(x, dtype) for name, x in shapes.items()}
        for shapes, dtype in zip(_shapes(sizes), ("float32", "bfloat16"), strict=True)
    )
    state = jax.tree.map(lambda x: placed(x.shape, x.dtype), jax.eval_shape(tx.init, trained))
    inputs = trained, state, frozen, placed((batch + 1,), "int32")
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*inputs)
    x = lowered.compile({"xla_gpu_autotune_level": 0}).memory_analysis()
    new = x.output_size_in_bytes - x.alias_size_in_bytes
    return x.argument_size_in_bytes + new + x.temp_size_in_bytes


if __name__ == "__main__":
    print(f"JAX {jax.__version__}, compiled and not run.")
    for title, sizes in MODELS.items():
        head = 4 * sizes.vocabulary * sizes.width
        peaks = ((x, *(peak(sizes, x, tx) for tx in OPTIMIZERS.values())) for x in BATCHES)
        rows = (
            [
                f"{batch:,} tokens",
                f"{adamw / 1e6:,.0f}",
                *(f"{(adamw - x) / head:.2f}" for x in ours),
            ]
            for batch, adamw, *ours in peaks
        )
        savings = (f"Heads that {name} saves" for name in list(OPTIMIZERS)[1:])
        table([title, "AdamW's peak, MB", *savings], rows)
