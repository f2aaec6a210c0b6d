"""The paper's decoder: pre-norm blocks, RoPE, QK-norm, SwiGLU, RMSNorm without gain, no biases."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from hilbert_head.cli.train.config import Model

_INIT = nnx.initializers.normal(0.02)
_QUERIES = 256  # How many positions' attention scores are held at once.


def soft_cap(logits: Array, cap: float | None) -> Array:
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def _rms_norm(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def _rotate(x: Array) -> Array:
    """Rotary positions on (batch, position, head, feature)."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000.0 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def _attend(q: Array, k: Array, v: Array) -> Array:
    """Causal attention on (batch, position, head, feature)."""
    positions = jnp.arange(q.shape[1])
    # In bfloat16, JAX's attention names a matmul algorithm that GPUs before Ampere do not have.
    if len(positions) <= _QUERIES and q.dtype != jnp.bfloat16:
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    @jax.checkpoint
    def one(item: tuple[Array, Array]) -> Array:
        query, position = item
        scores = jnp.einsum("bhf,bphf->bhp", query, k, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(scores * q.shape[-1] ** -0.5, where=positions <= position)
        return jnp.einsum("bhp,bphf->bhf", weights.astype(v.dtype), v)

    return jax.lax.map(one, (q.swapaxes(0, 1), positions), batch_size=_QUERIES).swapaxes(0, 1)


def _linear(inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=_INIT, dtype=dtype, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, config: Model, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width, self.head_width = config.width, config.head_width
        self.query, self.key, self.value, self.mix = (
            _linear(width, width, dtype, rngs) for _ in range(4)
        )
        self.gate, self.up = (_linear(width, 4 * width, dtype, rngs) for _ in range(2))
        self.down = _linear(4 * width, width, dtype, rngs)

    def __call__(self, x: Array) -> Array:
        h = _rms_norm(x)
        q, k, v = (
            layer(h).reshape(*x.shape[:2], -1, self.head_width)
            for layer in (self.query, self.key, self.value)
        )
        q, k = _rotate(_rms_norm(q)), _rotate(_rms_norm(k))
        x += self.mix(_attend(q, k, v).reshape(x.shape))
        h = _rms_norm(x)
        return x + self.down(jax.nn.silu(self.gate(h)) * self.up(h))


class Decoder(nnx.Module):
    """The blocks' parameters are stacked on a leading axis, so depth costs no compile time."""

    def __init__(self, config: Model, vocab_size: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config, self.dtype = config, dtype
        # Looked up in float32, so that a frequent token's gradient is summed in float32.
        self.embed = nnx.Embed(vocab_size, config.width, embedding_init=_INIT, rngs=rngs)
        keys = jax.random.split(rngs.params(), config.layers)
        self.blocks = nnx.vmap(lambda key: Block(config, dtype, nnx.Rngs(key)))(keys)
        if not config.tied:
            self.lm_head = _linear(config.width, vocab_size, dtype, rngs)

    def hidden(self, tokens: Array, constrain: Callable[[Array], Array] = lambda x: x) -> Array:
        """What the head reads. `constrain` places the activations between blocks on the mesh."""
        graph, stacked = nnx.split(self.blocks)

        def layer(x: Array, state: nnx.State) -> tuple[Array, None]:
            return constrain(nnx.merge(graph, state)(x)), None

        x = constrain(self.embed(tokens).astype(self.dtype))
        x, _ = jax.lax.scan(jax.checkpoint(layer) if self.config.remat else layer, x, stacked)
        return _rms_norm(x)

    def __call__(self, tokens: Array) -> Array:
        head = self.embed.attend if self.config.tied else self.lm_head
        return soft_cap(head(self.hidden(tokens)), self.config.soft_cap)
