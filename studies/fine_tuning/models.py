"""Pretrained GPT-2, Pythia and Llama models in plain JAX, and LoRA adapters for the first two."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.flax import load_file

Params = dict[str, Any]
_RANK = 8
# For each family, our names for the layers outside the blocks, the blocks' path, and those inside.
_NAMES = {
    "gpt2": (
        {"embed": "transformer.wte", "wpe": "transformer.wpe", "norm": "transformer.ln_f"},
        "transformer.h",
        {"qkv": "attn.c_attn", "out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
        | {"norm_1": "ln_1", "norm_2": "ln_2"},
    ),
    "gpt_neox": (
        {"embed": "gpt_neox.embed_in", "norm": "gpt_neox.final_layer_norm", "lm_head": "embed_out"},
        "gpt_neox.layers",
        {"qkv": "attention.query_key_value", "out": "attention.dense"}
        | {"up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h"}
        | {"norm_1": "input_layernorm", "norm_2": "post_attention_layernorm"},
    ),
    "llama": (
        {"embed": "model.embed_tokens", "norm": "model.norm"},
        "model.layers",
        {x: f"self_attn.{x}_proj" for x in "qkvo"}
        | {x: f"mlp.{x}_proj" for x in ("gate", "up", "down")}
        | {"norm_1": "input_layernorm", "norm_2": "post_attention_layernorm"},
    ),
}
_TABLES = {"embed": "embedding", "wpe": "embedding", "lm_head": "weight"}


class Shape(NamedTuple):
    """What the forward pass needs to know beside the parameters."""

    family: str
    head_width: int
    rotary_base: float


@functools.cache
def load(name: str) -> tuple[Shape, Params]:
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    stored, family = load_file(hf_hub_download(name, "model.safetensors")), config["model_type"]
    outer, blocks, inner = _NAMES[family]

    def layer(ours: str, path: str) -> Params:
        weight = stored[f"{path}.weight"]
        bias = {"bias": stored[f"{path}.bias"]} if f"{path}.bias" in stored else {}
        if ours in _TABLES or weight.ndim == 1:
            return {_TABLES.get(ours, "scale"): weight} | bias
        return {"kernel": weight if family == "gpt2" else weight.T} | bias

    params: Params = {ours: layer(ours, path) for ours, path in outer.items()}
    params["layers"] = [
        {ours: layer(ours, f"{blocks}.{i}.{path}") for ours, path in inner.items()}
        for i in range(config["n_layer" if family == "gpt2" else "num_hidden_layers"])
    ]
    heads = config["n_head" if family == "gpt2" else "num_attention_heads"]
    shape = Shape(family, head_of(params).shape[1] // heads, config.get("rope_theta", 1e4))
    return shape, jax.tree.map(lambda x: x.astype(jnp.float32), params)


def head_layer(params: Params) -> str:
    return "lm_head" if "lm_head" in params else "embed"


def head_of(params: Params) -> Array:
    return params[head_layer(params)][_TABLES[head_layer(params)]]


def new_adapters(params: Params, seed: int) -> list[Params]:
    """LoRA with a rank and an α of 8: on the attention's input, where PEFT puts it."""
    rng = np.random.default_rng(seed)

    def pair(inputs: int, outputs: int) -> Params:
        down = rng.uniform(-1, 1, (inputs, _RANK)) / inputs**0.5
        return {"lora_a": jnp.asarray(down, jnp.float32), "lora_b": jnp.zeros((_RANK, outputs))}

    return [{"qkv": pair(*x["qkv"]["kernel"].shape)} for x in params["layers"]]


def _norm(layer: Params, x: Array) -> Array:
    """LayerNorm, or RMSNorm where the layer has no bias."""
    if "bias" not in layer:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * layer["scale"]
    return jax.nn.standardize(x, algorithm="stable") * layer["scale"] + layer["bias"]


def _rotated(x: Array, width: int, base: float) -> Array:
    """Rotary positions, on the first `width` features of each attention head."""
    half = width // 2
    angles = np.arange(x.shape[1])[:, None, None] * base ** (-np.arange(half) / half)
    a, b, rest = jnp.split(x, [half, width], -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)


def _attention(shape: Shape, dense: Callable[[str, Array], Array], x: Array) -> Array:
    def by_head(y: Array, parts: int = 1) -> Array:
        return y.reshape(*x.shape[:2], -1, parts * shape.head_width)

    if shape.family == "gpt2":
        q, k, v = jnp.split(by_head(dense("qkv", x)), 3, 2)
    elif shape.family == "gpt_neox":
        q, k, v = jnp.split(by_head(dense("qkv", x), 3), 3, 3)
        q, k = (_rotated(y, shape.head_width // 4, shape.rotary_base) for y in (q, k))
    else:
        q, k, v = (by_head(dense(name, x)) for name in "qkv")
        q, k = (_rotated(y, shape.head_width, shape.rotary_base) for y in (q, k))
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    return dense("o" if shape.family == "llama" else "out", attended)


def _block(shape: Shape, layers: Params, adapters: Params, x: Array) -> Array:
    def dense(name: str, x: Array) -> Array:
        y = x @ layers[name]["kernel"] + layers[name].get("bias", 0)
        if name not in adapters:
            return y
        return y + x @ adapters[name]["lora_a"] @ adapters[name]["lora_b"]

    def mlp(x: Array) -> Array:
        if shape.family == "llama":
            return dense("down", jax.nn.silu(dense("gate", x)) * dense("up", x))
        return dense("down", jax.nn.gelu(dense("up", x), approximate=shape.family == "gpt2"))

    after = x + _attention(shape, dense, _norm(layers["norm_1"], x))
    side_by_side = shape.family == "gpt_neox"
    return after + mlp(_norm(layers["norm_2"], x if side_by_side else after))


def hidden(shape: Shape, params: Params, tokens: Array) -> Array:
    x = params["embed"]["embedding"][tokens].astype(jnp.float32)
    if "wpe" in params:
        x += params["wpe"]["embedding"][: tokens.shape[1]]
    for i, layers in enumerate(params["layers"]):
        x = _block(shape, layers, params["adapters"][i] if "adapters" in params else {}, x)
    return _norm(params["norm"], x)
