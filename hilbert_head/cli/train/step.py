"""The compiled functions of a run: initialise, step, evaluate, measure."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hilbert_head as hh
from hilbert_head.cli.train import mesh as meshes
from hilbert_head.cli.train import optimizer
from hilbert_head.cli.train.config import Config, Model
from hilbert_head.cli.train.model import Decoder, soft_cap

_PANEL = 1024  # Hidden states for the Hilbert RMS, about.


class State(NamedTuple):
    params: Any
    optimizer: Any


def head_kernel(tree: Any) -> Array:
    """The head's leaf of parameters or of updates, as d × V."""
    return tree["lm_head"]["kernel"] if "lm_head" in tree else tree["embed"]["embedding"].T


def _softmax(model: Model, kernel: Array, hidden: Array, targets: Array) -> tuple[Array, Array]:
    """Each token's loss, and the gradient of loss and z-loss with respect to `hidden @ kernel`."""
    capped = soft_cap(
        jnp.matmul(hidden, kernel, preferred_element_type=jnp.float32), model.soft_cap
    )
    top = capped.max(axis=1, keepdims=True)
    logits = capped - top
    hit = targets[:, None] == jnp.arange(logits.shape[1])
    odds = jnp.exp(logits)
    total = odds.sum(axis=1, keepdims=True)
    pull = 1 + 2 * model.z_loss * (top + jnp.log(total)) if model.z_loss else 1
    error = odds * (pull / total) - hit
    if model.soft_cap:
        error *= 1 - (capped / model.soft_cap) ** 2
    return jnp.log(total[:, 0]) - jnp.where(hit, logits, 0).sum(axis=1), error


class Program:
    """Batches are (micro-batch, sequence, context + 1) tokens. Devices split the sequences."""

    def __init__(
        self,
        config: Config,
        vocab_size: int,
        mesh: Mesh,
        head: optimizer.HeadFactory | None = None,
    ) -> None:
        self.config, self.vocab_size, self.mesh = config, vocab_size, mesh
        self._tx = optimizer.build(config, head)
        self._graph = nnx.graphdef(nnx.eval_shape(lambda: self._model(jnp.int32(0))))
        shapes = jax.eval_shape(self._init, jnp.int32(0))
        placed, everywhere = meshes.shardings(shapes, mesh), NamedSharding(mesh, P())
        self.abstract_state = jax.tree.map(
            lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, placed
        )
        self.abstract_batch = jax.ShapeDtypeStruct(
            (config.accumulate, config.batch_size // config.accumulate, config.context + 1),
            jnp.int32,
            sharding=NamedSharding(mesh, P(None, meshes.BATCH_AXES)),
        )
        head_sharding = meshes.shardings(jax.eval_shape(head_kernel, shapes.params), mesh)
        self.init = jax.jit(self._init, out_shardings=placed)
        # Compiled apart, so that a sweep of rates finds the model's half in the compilation cache.
        self.gradient = jax.jit(self._gradient, out_shardings=(everywhere, placed.params))
        self.update = jax.jit(self._update, donate_argnums=0, out_shardings=(placed, head_sharding))
        self.losses = jax.jit(self._losses, out_shardings=everywhere)
        self.geometry = jax.jit(self._geometry, out_shardings=everywhere)

    @property
    def parameter_count(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self.abstract_state.params))

    def _model(self, seed: Array) -> Decoder:
        rngs = nnx.Rngs(jax.random.key(seed))
        return Decoder(self.config.model, self.vocab_size, jnp.dtype(self.config.dtype), rngs)

    def _init(self, seed: Array) -> State:
        params = nnx.to_pure_dict(nnx.state(self._model(seed)))
        return State(params, self._tx.init(params))

    def _by_sequence(self, x: Array) -> Array:
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, P(meshes.BATCH_AXES)))

    def hidden(self, params: Any, tokens: Array) -> Array:
        """What the head reads, at all positions but the last."""
        return nnx.merge(self._graph, params).hidden(tokens[:, :-1], self._by_sequence)

    def _chunks(self, x: Array) -> Array:
        """(sequence, position, ...) cut by position, into chunks of `loss_tokens` a device."""
        held = len(x) // (self.mesh.shape["data"] * self.mesh.shape["fsdp"])
        most = max(self.config.loss_tokens // held, 1)
        size = max(n for n in range(1, min(most, x.shape[1]) + 1) if x.shape[1] % n == 0)
        chunks = x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)
        return chunks.reshape(len(chunks), -1, *x.shape[2:])

    def _unchunk(self, x: Array) -> Array:
        sequences = self.abstract_batch.shape[1]
        x = x.reshape(len(x), sequences, -1, *x.shape[2:]).swapaxes(0, 1)
        return x.reshape(sequences, -1, *x.shape[3:])

    def _micro_gradient(self, params: Any, tokens: Array) -> tuple[Array, Any]:
        """A micro-batch's part of the mean loss. Each chunk's logits are made, used and dropped."""
        hidden, backward = jax.vjp(lambda p: self.hidden(p, tokens), params)
        kernel = head_kernel(params).astype(hidden.dtype)
        count = self.config.batch_size * self.config.context

        def chunk(total: Array, item: tuple[Array, Array]) -> tuple[Array, Any]:
            losses, error = _softmax(self.config.model, kernel, *item)
            error = (error / count).astype(hidden.dtype)
            total += jnp.matmul(item[0].T, error, preferred_element_type=jnp.float32)
            return total, (losses.sum() / count, error @ kernel.T)

        items = (self._chunks(hidden), self._chunks(tokens[:, 1:]))
        for_kernel, (losses, for_hidden) = lax.scan(chunk, jnp.zeros(kernel.shape), items)
        (grads,) = backward(self._unchunk(for_hidden))
        if self.config.model.tied:
            table = grads["embed"]["embedding"] + for_kernel.T
            return losses.sum(), grads | {"embed": {"embedding": table}}
        return losses.sum(), grads | {"lm_head": {"kernel": for_kernel}}

    def _gradient(self, params: Any, batch: Array) -> tuple[Array, Any]:
        def add(total: Any, tokens: Array) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, self._micro_gradient(params, tokens)), None

        return lax.scan(add, (jnp.zeros(()), optax.tree.zeros_like(params)), batch)[0]

    def _update(self, state: State, grads: Any) -> tuple[State, Array]:
        updates, inner = self._tx.update(grads, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        return State(params, inner), head_kernel(updates)

    def step(self, state: State, batch: Array) -> tuple[State, Array, Array]:
        """The new state, the batch's loss, and the head's step. It consumes `state`."""
        loss, grads = self.gradient(state.params, batch)
        state, head_step = self.update(state, grads)
        return state, loss, head_step

    def _losses(self, params: Any, batch: Array) -> Array:
        """Each token's loss, as (micro-batch, sequence, position)."""
        kernel = head_kernel(params).astype(self.config.dtype)

        def micro_batch(tokens: Array) -> Array:
            items = (self._chunks(self.hidden(params, tokens)), self._chunks(tokens[:, 1:]))
            return self._unchunk(
                lax.map(lambda item: _softmax(self.config.model, kernel, *item)[0], items)
            )

        return lax.map(micro_batch, batch)

    def _geometry(self, params: Any, head_step: Array, batch: Array) -> dict[str, Array]:
        stride = max(self.config.batch_size * self.config.context // _PANEL, 1)
        panel = lax.map(lambda tokens: self.hidden(params, tokens)[:, ::-stride], batch)
        return {
            "step_diameter": hh.diameter(head_step, vocab_axis=1),
            "closest_pair": hh.closest_pair(head_step, vocab_axis=1).distance,
            "hilbert_rms": hh.hilbert_rms(head_step, panel, vocab_axis=1),
        }
