"""One training run on the trainer's model and gradient, which a deadline can interrupt."""

import functools
import math
import pickle
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
from jax import Array, lax
from msgspec.structs import replace

import hilbert_head as hh
from hilbert_head.cli.files import write_whole
from hilbert_head.cli.train import mesh
from hilbert_head.cli.train.config import Config, Mesh
from hilbert_head.cli.train.model import soft_cap
from hilbert_head.cli.train.step import Program, head_kernel
from studies.pretraining import heads
from studies.pretraining.protocol import Options
from studies.pretraining.texts import Feed

BLOCKS = 8  # The held-out loss is kept in this many parts, which show the evaluation's noise.
_NOTHING_SEEN = {"least": np.float32("inf")} | dict.fromkeys(
    ("diameter", "hilbert_rms", "spike"), np.float32(0)
)


class OutOfTimeError(Exception):
    """The deadline has passed. What was done is saved."""


@functools.cache
def _model(config: Config) -> Program:
    return Program(config, config.vocab_size, mesh.build(config), lambda _: optax.identity())


class Trainer:
    """The compiled functions of one setting and head, on one device, for any seed and options."""

    def __init__(self, config: Config, head: str) -> None:
        self.config, self.head = config, head
        self.program = _model(replace(config, mesh=Mesh(1), clip=1.0, warmup=0.0))
        self.init, self.watch, self.logits = map(jax.jit, (self._init, self._watch, self._logits))
        self.update = jax.jit(self._update, donate_argnums=(0, 1))

    def _init(self, params: Any, options: Options) -> Any:
        return heads.build(self.head, options, self.config).init(params)

    def _update(self, params: Any, state: Any, grads: Any, options: Options) -> tuple[Any, ...]:
        updates, state = heads.build(self.head, options, self.config).update(grads, state, params)
        return optax.apply_updates(params, updates), state, head_kernel(updates)

    def _logits(self, params: Any, probe: Array) -> tuple[Array, Array]:
        hidden = self.program.hidden(params, probe).astype(jnp.float32)
        return soft_cap(hidden @ head_kernel(params), self.config.model.soft_cap), hidden

    def _watch(self, params: Any, step: Array, probe: Array, seen: dict) -> dict[str, Array]:
        """The run's extremes, with this step counted."""
        logits, hidden = self._logits(params, probe)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, probe[:, 1:]).mean()
        reach = 2 * jnp.linalg.norm(step - step.mean(1, keepdims=True), axis=0).max()
        diameter = lax.cond(
            reach > seen["diameter"], lambda: hh.diameter(step, vocab_axis=1), lambda: reach
        )
        found = {
            "diameter": diameter,
            "hilbert_rms": hh.hilbert_rms(step, hidden, vocab_axis=1),
            "spike": loss - seen["least"],
        }
        largest = {name: jnp.maximum(seen[name], x) for name, x in found.items()}
        return largest | {"least": jnp.minimum(seen["least"], loss)}

    def train(
        self, feed: Feed, options: Options, *, watch: bool, saved: Path, deadline: float
    ) -> tuple[Any, dict[str, float]]:
        """The final parameters, and with `watch`, the largest step and spike on the way."""
        if saved.exists():
            first, params, state, seen = pickle.loads(saved.read_bytes())
        else:
            first, params = 0, self.program.init(feed.config.seed).params
            state = self.init(params, options)
            seen = _NOTHING_SEEN
        for step in range(first, self.config.steps):
            batch = feed.batch(step).reshape(self.program.abstract_batch.shape)
            loss, grads = self.program.gradient(params, batch)
            params, state, head_step = self.update(params, state, grads, options)
            if watch:
                seen = self.watch(params, head_step, feed.probe, seen)
            if step % 16 == 0 and not math.isfinite(loss):
                break
            if time.monotonic() > deadline:
                saved.parent.mkdir(parents=True, exist_ok=True)
                write_whole(saved, pickle.dumps(jax.device_get((step + 1, params, state, seen))))
                raise OutOfTimeError
        return params, {name: float(x) for name, x in seen.items() if watch and name != "least"}

    def evaluate(self, params: Any, feed: Feed) -> dict[str, Any]:
        """Rare tokens are all but the most frequent quarter of the vocabulary.

        `unused` is the mean log-probability of the tokens that the training text never has.
        """
        batches = feed.held_out.reshape(-1, *self.program.abstract_batch.shape)
        losses = np.stack([self.program.losses(params, batch) for batch in batches])
        losses = np.nan_to_num(losses.astype(np.float64), nan=np.inf, posinf=np.inf)
        rare = np.isin(batches[..., 1:], feed.by_count[len(feed.by_count) // 4 :])
        found = {
            "loss": losses.mean(),
            "rare_loss": losses[rare].mean(),
            "blocks": losses.reshape(BLOCKS, -1).mean(axis=1).round(5).tolist(),
        }
        if feed.unused.any():
            logits = np.asarray(self.logits(params, feed.probe)[0], np.float64)
            found["unused"] = scipy.special.log_softmax(logits, axis=-1)[..., feed.unused].mean()
        return found


trainer = functools.cache(Trainer)
