"""One fine-tuning run of a pretrained model."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from studies.fine_tuning import models, optimizers, protocol, texts
from studies.fine_tuning.models import Params, Shape
from studies.fine_tuning.protocol import CONTEXT, EVAL_TOKENS, SEQUENCES, Arm, Setting

Plan = tuple[str, str, float, int]  # The arguments of `optimizers.build` that are not traced.
_WATCHED = 8  # The change of the log-odds is measured at one position in this many.


class Batches(NamedTuple):
    """`inputs` are tokens, or the hidden states where only an untied head is trained."""

    inputs: np.ndarray
    targets: np.ndarray


class Job(NamedTuple):
    """What the runs of one setting and seed share. `before` has the losses on `held_out`."""

    shape: Shape
    params: Params
    train: Batches
    held_out: list[Batches]  # The new text, and the old one.
    before: list[np.ndarray]


def _losses(shape: Shape, params: Params, batch: Batches) -> tuple[Array, Array]:
    """Each token's loss, and its hidden state."""
    hidden = batch.inputs if batch.inputs.ndim == 3 else models.hidden(shape, params, batch.inputs)
    hidden = hidden.reshape(-1, hidden.shape[-1])
    logits = hidden @ models.head_of(params).astype(jnp.float32).T
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets.ravel()), hidden


_jitted_losses = jax.jit(_losses, static_argnums=0)
_jitted_hidden = jax.jit(models.hidden, static_argnums=0)


def _evaluate(shape: Shape, params: Params, batches: Batches) -> np.ndarray:
    each = (_jitted_losses(shape, params, Batches(*x))[0] for x in zip(*batches, strict=True))
    return np.concatenate(list(each), dtype=np.float64)


@functools.partial(jax.jit, static_argnums=0)
def _init(plan: Plan, options: dict[str, float], trained: Params) -> Any:
    return optimizers.build(*plan, options).init(trained)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames=("trained", "state"))
def _step(
    shape: Shape,
    plan: Plan,
    options: dict[str, float],
    frozen: Params,
    batch: Batches,
    trained: Params,
    state: Any,
) -> tuple[Params, Any, Array]:
    """The new weights and state, and the most that the head's update changed a log-odds."""

    def loss(trained: Params) -> tuple[Array, Array]:
        losses, hidden = _losses(shape, frozen | trained, batch)
        return losses.mean(), hidden

    grads, hidden = jax.grad(loss, has_aux=True)(trained)
    updates, state = optimizers.build(*plan, options).update(grads, state, trained)
    changes = models.head_of(updates).astype(jnp.float32) @ hidden[_WATCHED - 1 :: _WATCHED].T
    return optax.apply_updates(trained, updates), state, jnp.ptp(changes, axis=0).max()


def _with_tables(params: Params, change: Any) -> Params:
    return params | {x: jax.tree.map(change, params[x]) for x in {"embed", "lm_head"} & {*params}}


def _with_vocabulary_cut(
    params: Params, parts: list[np.ndarray], size: int
) -> tuple[Params, list[np.ndarray]]:
    """Keeps the tokens that the run meets, and fills up with the lowest ids, which are common."""
    used = np.isin(np.arange(len(models.head_of(params))), np.concatenate(parts, axis=None))
    assert used.sum() <= size
    assert max(map(np.max, parts)) < len(used), "Added tokens need the whole vocabulary."
    kept = np.sort(np.argsort(~used, kind="stable")[:size])
    return _with_tables(params, lambda x: x[kept]), [np.searchsorted(kept, x) for x in parts]


@functools.lru_cache(1)
def _job(setting: Setting, seed: int) -> Job:
    model, half = protocol.MODELS[setting.model], int(not protocol.is_tuning(seed))
    shape, params = models.load(model)
    new = texts.load(setting.text, model, CONTEXT, setting.added, len(models.head_of(params)))
    held_out = (
        x.sample(half, EVAL_TOKENS, seed) for x in (new, texts.load("News", model, CONTEXT))
    )
    tokens = [new.batches(seed, setting.steps, SEQUENCES)]
    tokens += [x.reshape(-1, SEQUENCES, CONTEXT + 1) for x in held_out]
    if setting.vocabulary:
        params, tokens = _with_vocabulary_cut(params, tokens, setting.vocabulary)
    # An added token's rows start at the mean row.
    params = _with_tables(params, lambda x: jnp.vstack([x, *[x.mean(0)] * setting.added]))
    params = optax.tree.cast(params, setting.dtype)
    parts = [Batches(x[..., :-1], x[..., 1:]) for x in tokens]
    if setting.trained == "head":
        hidden = (
            np.stack([_jitted_hidden(shape, params, x) for x in part.inputs]) for part in parts
        )
        parts = [part._replace(inputs=x) for part, x in zip(parts, hidden, strict=True)]
        params = {"lm_head": {"weight": models.head_of(params)}}
    return Job(shape, params, parts[0], parts[1:], [_evaluate(shape, params, x) for x in parts[1:]])


def _trained(setting: Setting, params: Params, seed: int) -> Params:
    names = [models.head_layer(params), *["embed"] * bool(setting.added)]
    trained = params if setting.trained == "all" else {x: params[x] for x in names}
    if setting.trained == "lora":
        trained["adapters"] = models.new_adapters(params, seed)
    return jax.tree.map(jnp.copy, trained)


def fine_tune(setting: Setting, arm: Arm, seed: int) -> dict[str, float]:
    """The change of the held-out loss on the new text, and on the old one, which is forgetting."""
    job, steps = _job(setting, seed), round(arm.length * setting.steps)
    plan = arm.head, models.head_layer(job.params), setting.rate, steps
    options = dict(arm.options, factor=arm.factor)
    trained = _trained(setting, job.params, seed)
    frozen = {key: x for key, x in job.params.items() if key not in trained}
    state, changes = _init(plan, options, trained), []
    for batch in zip(*(x[:steps] for x in job.train), strict=True):
        inputs = options, frozen, Batches(*batch), trained, state
        trained, state, change = _step(job.shape, plan, *inputs)
        changes.append(float(change))

    new, old = (_evaluate(job.shape, frozen | trained, part) for part in job.held_out)
    found = {
        "before": job.before[0].mean(),
        "loss": (new - job.before[0]).mean(),
        "forgetting": (old - job.before[1]).mean(),
        "log_odds": max(changes),
    }
    if setting.added:
        added = job.held_out[0].targets.ravel() >= len(models.head_of(trained)) - setting.added
        found |= {"added_before": job.before[0][added].mean(), "added": new[added].mean()}
    found = {key: float(f"{np.nan_to_num(x, nan=np.inf):.6g}") for key, x in found.items()}
    return found | {"state": sum(x.nbytes for x in jax.tree.leaves(state))}
