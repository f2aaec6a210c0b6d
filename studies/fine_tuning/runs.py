"""One fine-tuning run of a pretrained model."""

import functools
from collections.abc import Sequence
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
_PADDED = 32  # Logits are computed for a multiple of this many positions, to compile few programs.


class Batch(NamedTuple):
    """A step's sequences, and the positions in them that count in the loss.

    Attributes:
        inputs: Tokens, or the hidden states where only an untied head is trained.
        positions: Indices into the flattened inputs.
        targets: The token that follows each of those positions.
        counts: False where a position is only padding.
    """

    inputs: np.ndarray
    positions: np.ndarray
    targets: np.ndarray
    counts: np.ndarray


class Scores(NamedTuple):
    """A value for each position that counts. In a chat the last token is the end marker."""

    targets: np.ndarray
    losses: np.ndarray
    last_is_likeliest: np.ndarray


class Job(NamedTuple):
    """What the runs of one setting and seed share. `before` has the scores on `held_out`."""

    shape: Shape
    params: Params
    train: list[Batch]
    held_out: list[list[Batch]]  # The new text, and the old one.
    turn_ends: list[Batch]  # Empty, except in a chat.
    before: list[Scores]


def _batch(tokens: np.ndarray, counts: np.ndarray) -> Batch:
    """`counts` says of each token whether predicting it counts."""
    counts = counts[:, 1:].ravel()
    size = max(1, -(-counts.sum() // _PADDED)) * _PADDED
    kept = np.argsort(~counts, kind="stable")[:size]
    return Batch(tokens[:, :-1], kept, tokens[:, 1:].ravel()[kept], counts[kept])


def _hidden(shape: Shape, params: Params, batch: Batch) -> Array:
    hidden = batch.inputs if batch.inputs.ndim == 3 else models.hidden(shape, params, batch.inputs)
    return jnp.reshape(hidden, (-1, hidden.shape[-1]))


@functools.partial(jax.jit, static_argnums=0)
def _scores(shape: Shape, params: Params, batch: Batch) -> tuple[Array, Array]:
    head = models.head_of(params).astype(jnp.float32)
    logits = _hidden(shape, params, batch)[batch.positions] @ head.T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
    return losses, logits[:, -1] >= logits.max(1)


def _evaluate(shape: Shape, params: Params, batches: list[Batch]) -> Scores:
    each = [
        [np.asarray(y)[x.counts] for y in (x.targets, *_scores(shape, params, x))] for x in batches
    ]
    targets, losses, likeliest = map(np.concatenate, zip(*each, strict=True))
    return Scores(targets, losses.astype(np.float64), likeliest)


@functools.partial(jax.jit, static_argnums=0)
def _gradient(shape: Shape, frozen: Params, trained: Params, batch: Batch) -> tuple[Params, Array]:
    """The mean loss's gradient, and the hidden states that are watched.

    The softmax's part is written out, since on a CPU `jax.grad` takes 1.7 times as long over it.
    """

    def factors(trained: Params) -> tuple[tuple[Array, Array], Array]:
        hidden = _hidden(shape, frozen | trained, batch)
        head = models.head_of(trained).astype(jnp.float32)
        return (head, hidden[batch.positions]), hidden[_WATCHED - 1 :: _WATCHED]

    (head, hidden), backward, watched = jax.vjp(factors, trained, has_aux=True)
    logits = hidden @ head.T
    odds = jnp.exp(logits - logits.max(1, keepdims=True))
    weights = (batch.counts / jnp.maximum(batch.counts.sum(), 1))[:, None]
    shares = weights / odds.sum(1, keepdims=True)
    of_head = (odds.T @ (shares * hidden)).at[batch.targets].add(-weights * hidden)
    of_hidden = shares * (odds @ head) - weights * head[batch.targets]
    return backward((of_head, of_hidden))[0], watched


@functools.partial(jax.jit, static_argnums=0)
def _init(plan: Plan, options: dict[str, float], trained: Params) -> Any:
    return optimizers.build(*plan, options).init(trained)


@functools.partial(jax.jit, static_argnums=0, donate_argnames=("trained", "state"))
def _update(
    plan: Plan,
    options: dict[str, float],
    grads: Params,
    watched: Array,
    trained: Params,
    state: Any,
) -> tuple[Params, Any, Array]:
    """The new weights and state, and the most that the head's update changed a log-odds."""
    updates, state = optimizers.build(*plan, options).update(grads, state, trained)
    changes = models.head_of(updates).astype(jnp.float32) @ watched.T
    return optax.apply_updates(trained, updates), state, jnp.ptp(changes, axis=0).max()


def _with_added_rows(params: Params, spellings: Sequence[Sequence[int]], start: str) -> Params:
    def grown(table: Array) -> Array:
        if start == "mean":
            return jnp.vstack([table, *[table.mean(0)] * len(spellings)])
        return jnp.vstack([table, *(table[np.array(x)].mean(0) for x in spellings)])

    return params | {x: jax.tree.map(grown, params[x]) for x in {"embed", "lm_head"} & {*params}}


@functools.lru_cache(1)
def _job(setting: Setting, seed: int) -> Job:
    model, half = protocol.MODELS[setting.model], int(not protocol.is_tuning(seed))
    shape, params = models.load(model)
    first = len(models.head_of(params))
    text = texts.load(setting.text, model, CONTEXT, setting.added, first)
    params = _with_added_rows(params, text.spellings, setting.start)
    params = optax.tree.cast(params, setting.dtype)
    new, old = (
        x.sample(half, EVAL_TOKENS, seed).reshape(-1, SEQUENCES, CONTEXT + 1)
        for x in (text, texts.load("News", model, CONTEXT))
    )

    def batches(tokens: np.ndarray, masked: bool) -> list[Batch]:
        counts = texts.in_replies(tokens, first) if masked else np.ones_like(tokens, bool)
        return list(map(_batch, tokens, counts))

    train = text.batches(seed, setting.steps, SEQUENCES)
    parts = [batches(train, setting.is_chat), batches(new, setting.is_chat), batches(old, False)]
    checked = new[: protocol.CHECKED_BATCHES * setting.is_chat]
    ends = texts.in_replies(checked, first) & (checked == first + setting.added - 1)
    if setting.trained == "head":
        hidden = functools.partial(jax.jit(models.hidden, static_argnums=0), shape, params)
        parts = [[x._replace(inputs=hidden(x.inputs)) for x in part] for part in parts]
        params = {"lm_head": {"weight": models.head_of(params)}}
    before = [_evaluate(shape, params, x) for x in parts[1:]]
    return Job(shape, params, parts[0], parts[1:], list(map(_batch, checked, ends)), before)


def _trained(setting: Setting, params: Params, seed: int) -> Params:
    names = [models.head_layer(params), *["embed"] * bool(setting.added)]
    trained = params if setting.trained == "all" else {x: params[x] for x in names}
    if setting.trained == "lora":
        trained["adapters"] = models.new_adapters(params, seed)
    return jax.tree.map(jnp.copy, trained)


def _figures(setting: Setting, job: Job, params: Params) -> dict[str, float]:
    new, old = (_evaluate(job.shape, params, part) for part in job.held_out)
    new_before, old_before = (x.losses for x in job.before)
    found = {
        "before": new_before.mean(),
        "old_before": old_before.mean(),
        "loss": (new.losses - new_before).mean(),
        "forgetting": (old.losses - old_before).mean(),
    }
    added = new.targets >= len(models.head_of(params)) - setting.added
    if setting.added:
        found |= {"added_before": new_before[added].mean(), "added": new.losses[added].mean()}
    if setting.is_chat:  # The end marker is the only added token that counts.
        ends = new.last_is_likeliest
        found |= {"ends": ends[added].mean(), "ends_early": ends[~added].mean()}
    return found


def fine_tune(setting: Setting, arm: Arm, seed: int) -> dict[str, Any]:
    """The change of the held-out loss on the new text, and on the old one, which is forgetting.

    In a chat, "reliable_at" is the step at which the model first ends its turns reliably, or None.
    """
    job, steps = _job(setting, seed), round(arm.length * setting.steps)
    plan = arm.head, models.head_layer(job.params), setting.rate, steps
    options = dict(arm.options, factor=arm.factor)
    trained = _trained(setting, job.params, seed)
    frozen = {key: x for key, x in job.params.items() if key not in trained}
    state, changes = _init(plan, options, trained), []
    checking, reliable_at = setting.is_chat and not protocol.is_tuning(seed), None
    for step, batch in enumerate(job.train[:steps], 1):
        grads, watched = _gradient(job.shape, frozen, trained, batch)
        trained, state, change = _update(plan, options, grads, watched, trained, state)
        changes.append(float(change))
        if checking and not reliable_at and step % protocol.CHECK_EVERY == 0:
            ends = _evaluate(job.shape, frozen | trained, job.turn_ends).last_is_likeliest
            reliable_at = step if ends.mean() >= protocol.RELIABLY else None

    figures = _figures(setting, job, frozen | trained) | {"log_odds": max(changes)}
    found = {key: float(f"{np.nan_to_num(x, nan=np.inf):.6g}") for key, x in figures.items()}
    found["state"] = sum(x.nbytes for x in jax.tree.leaves(state))
    return found | ({"reliable_at": reliable_at} if checking else {})
