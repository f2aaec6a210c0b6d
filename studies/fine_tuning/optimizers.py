"""The arms' optimizers. Options may be traced, so that one compiled step serves a whole search."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

import hilbert_head as hh
from studies.fine_tuning.models import Params
from studies.fine_tuning.protocol import LEAN, PACED

Optimizer = optax.GradientTransformation


def _to_bfloat16(x: Array, key: Array) -> Array:
    """Stochastic rounding: adds 16 random bits below those that bfloat16 keeps, and cuts there."""
    bits = lax.bitcast_convert_type(x, jnp.uint32) + jax.random.bits(key, x.shape, jnp.uint16)
    return lax.bitcast_convert_type(bits >> 16 << 16, jnp.float32)


def _rounding_adamw(rate: optax.Schedule, **options: Any) -> Optimizer:
    """AdamW at its best on a bfloat16 head: float32 moments, and stochastic rounding."""
    adamw = optax.adamw(rate, **options)
    wide = functools.partial(optax.tree.cast, dtype=jnp.float32)

    def update(grads: Params, state: Any, params: Params) -> tuple[Params, Any]:
        updates, state = adamw.update(wide(grads), state, wide(params))
        key = jax.random.key(state[0].count)
        rounded = jax.tree.map(lambda p, u: _to_bfloat16(p + u, key) - p, wide(params), updates)
        return rounded, state

    return Optimizer(lambda params: adamw.init(wide(params)), update)


_PARTITIONED: dict[str, Callable[..., Optimizer]] = {
    "adamw": optax.adamw,
    "rounding-adamw": _rounding_adamw,
    # Without the weights' scale as a factor, its learning rate means about what AdamW's does.
    "adafactor": functools.partial(optax.adafactor, multiply_by_parameter_scale=False),
    "frozen": lambda _: optax.set_to_zero(),
}


def build(head: str, layer: str, peak: float, steps: int, options: dict[str, Any]) -> Optimizer:
    """Every arm clips by the global norm, and has default AdamW on all but the head's `layer`."""
    warmup, options = steps // 10, dict(options)
    of_body = optax.warmup_cosine_decay_schedule(
        peak / (warmup + 1), peak, warmup, steps, peak / 10
    )
    factor, body = options.pop("factor"), optax.adamw(of_body)

    def of_head(step: Array) -> Array:
        return factor * of_body(step)

    def labels(params: Params) -> Params:
        return {key: "head" if key == layer else "body" for key in params}

    # Beside adapters, an embedding might be trained for the input alone, so we say that it is the
    # head.
    tied = "embed/embedding" if layer == "embed" else None
    if head in _PARTITIONED:
        tx = optax.partition({"head": _PARTITIONED[head](of_head, **options), "body": body}, labels)
    elif head == LEAN.head:  # It has the body's learning rate.
        tx = hh.lean_adamw(of_body, head=tied)
    else:
        assert head == PACED.head, head
        tx = hh.with_paced_head(body, of_head, weight_decay=1e-4, head=tied)
    return optax.chain(optax.clip_by_global_norm(1.0), tx)
