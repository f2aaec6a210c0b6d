"""Pretrained GPT-2 and Pythia models in plain JAX, with optional LoRA adapters."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file

Params = dict[str, Any]
_RANK = 8
_DENSE, _NORMS = ("qkv", "out", "up", "down"), ("norm_1", "norm_2")
_GPT2 = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj", "ln_1", "ln_2"
_PYTHIA = (
    *("attention.query_key_value", "attention.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
    *("input_layernorm", "post_attention_layernorm"),
)


class Shape(NamedTuple):
    """What the forward pass needs to know beside the parameters."""

    is_gpt2: bool
    heads: int


@functools.cache
def load(name: str) -> tuple[Shape, Params]:
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    is_gpt2 = config["model_type"] == "gpt2"
    blocks, layers = ("transformer.h", _GPT2) if is_gpt2 else ("gpt_neox.layers", _PYTHIA)

    def layer(path: str) -> Params:
        weight, bias = stored[f"{path}.weight"], stored[f"{path}.bias"]
        if weight.ndim == 1:
            return {"scale": weight, "bias": bias}
        return {"kernel": weight if is_gpt2 else weight.T, "bias": bias}

    params: Params = {
        "layers": [
            {a: layer(f"{blocks}.{i}.{b}") for a, b in zip(_DENSE + _NORMS, layers, strict=True)}
            for i in range(config["n_layer" if is_gpt2 else "num_hidden_layers"])
        ],
        "norm": layer("transformer.ln_f" if is_gpt2 else "gpt_neox.final_layer_norm"),
    }
    if is_gpt2:
        params["embed"] = {"embedding": stored["transformer.wte.weight"]}
        params["wpe"] = {"embedding": stored["transformer.wpe.weight"]}
    else:
        params["embed"] = {"embedding": stored["gpt_neox.embed_in.weight"]}
        params["lm_head"] = {"weight": stored["embed_out.weight"]}
    shape = Shape(is_gpt2, config["n_head" if is_gpt2 else "num_attention_heads"])
    return shape, jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), params)


def head_of(params: Params) -> Array:
    return params["lm_head"]["weight"] if "lm_head" in params else params["embed"]["embedding"]


def new_adapters(params: Params, seed: int) -> list[Params]:
    """LoRA with a rank and an α of 8: on the attention's input, where PEFT puts it."""
    rng = np.random.default_rng(seed)

    def pair(inputs: int, outputs: int) -> Params:
        down = rng.uniform(-1, 1, (inputs, _RANK)) / inputs**0.5
        return {"lora_a": jnp.asarray(down, jnp.float32), "lora_b": jnp.zeros((_RANK, outputs))}

    return [{"qkv": pair(*x["qkv"]["kernel"].shape)} for x in params["layers"]]


def _norm(layer: Params, x: Array) -> Array:
    return jax.nn.standardize(x, algorithm="stable") * layer["scale"] + layer["bias"]


def _rotated(x: Array) -> Array:
    """Pythia's rotary positions, on the first quarter of each attention head."""
    half = x.shape[-1] // 8
    angles = np.arange(x.shape[1])[:, None, None] * 1e4 ** (-np.arange(half) / half)
    a, b, rest = jnp.split(x, [half, 2 * half], -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)


def _block(shape: Shape, layers: Params, adapters: Params, x: Array) -> Array:
    def dense(name: str, x: Array) -> Array:
        y = x @ layers[name]["kernel"] + layers[name]["bias"]
        if name not in adapters:
            return y
        return y + x @ adapters[name]["lora_a"] @ adapters[name]["lora_b"]

    def mlp(x: Array) -> Array:
        up = dense("up", _norm(layers["norm_2"], x))
        return dense("down", jax.nn.gelu(up, approximate=shape.is_gpt2))

    qkv = dense("qkv", _norm(layers["norm_1"], x))
    if shape.is_gpt2:
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * shape.heads, -1), 3, 2)
    else:
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], shape.heads, -1), 3, 3)
        q, k = _rotated(q), _rotated(k)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    after = x + dense("out", attended.reshape(x.shape))
    return after + mlp(after if shape.is_gpt2 else x)  # Pythia runs the two side by side.


def hidden(shape: Shape, params: Params, tokens: Array) -> Array:
    x = params["embed"]["embedding"][tokens].astype(jnp.float32)
    if shape.is_gpt2:
        x += params["wpe"]["embedding"][: tokens.shape[1]]
    for i, layers in enumerate(params["layers"]):
        x = _block(shape, layers, params["adapters"][i] if "adapters" in params else {}, x)
    return _norm(params["norm"], x)
