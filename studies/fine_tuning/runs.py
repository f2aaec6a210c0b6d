"""One fine-tuning run of a pretrained model."""

import collections
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import hilbert_head as hh
from studies.fine_tuning import models, texts
from studies.fine_tuning.models import Params, Shape
from studies.fine_tuning.protocol import CONTEXT, EVAL_TOKENS, SEQUENCES, Run, Setting, is_tuning

_EVAL_SEQUENCES = 16


class Batches(NamedTuple):
    """`inputs` are tokens, or the hidden states where only an untied head is trained."""

    inputs: np.ndarray
    targets: np.ndarray


def _like_paced(
    rate: optax.Schedule, width: int, damping: float = 0.2, max_gain: float = 3.5
) -> optax.GradientTransformation:
    """`paced` on an untied head, as the chain of its pieces, in which constants can be changed."""
    return optax.chain(
        hh.scale_by_row_rms(0.999, None, fisher=True),
        optax.scale(0.87),
        hh.scale_by_running_gram(damping=damping, max_gain=max_gain),
        hh.limit_diameter(2, beta=0.4),
        hh.center_rows(),
        optax.scale_by_learning_rate(lambda count: width**0.5 * rate(count)),
    )


def _optimizer(
    head: str, name: str, setting: Setting, width: int, options: dict[str, Any]
) -> optax.GradientTransformation:
    """`name` is the head's layer. Every arm clips by the global norm, and has AdamW on the rest."""
    peak, warmup = options["rate"], setting.steps // 10
    schedule = optax.warmup_cosine_decay_schedule(1 / (warmup + 1), 1, warmup, setting.steps, 0.1)
    rest = {key: x for key, x in options.items() if key not in ("rate", "factor")}

    def of_body(step: Array) -> Array:
        return peak * schedule(step)

    def of_head(step: Array) -> Array:
        return options["factor"] * of_body(step)

    def labels(params: Params) -> Params:
        return {key: "head" if key == name else "body" for key in params}

    if head == "line":
        tx = hh.with_paced_head(optax.adamw(of_body), of_head, **rest)
    else:
        if head == "adamw":
            own = optax.adamw(of_head, **rest)
        else:
            own = _like_paced(of_head, width, **rest)
        tx = optax.partition({"head": own, "body": optax.adamw(of_body)}, labels)
    return optax.chain(optax.clip_by_global_norm(1.0), tx)


def _losses(shape: Shape, params: Params, batch: Batches) -> Array:
    hidden = batch.inputs if batch.inputs.ndim == 3 else models.hidden(shape, params, batch.inputs)
    logits = hidden.reshape(-1, hidden.shape[-1]) @ models.head_of(params).astype(jnp.float32).T
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets.ravel())


_jitted_losses = jax.jit(_losses, static_argnums=0)
_jitted_hidden = jax.jit(models.hidden, static_argnums=0)


def _evaluate(shape: Shape, params: Params, batches: Batches) -> np.ndarray:
    each = (_jitted_losses(shape, params, Batches(*batch)) for batch in zip(*batches, strict=True))
    return np.concatenate(list(each), dtype=np.float64)


def _built(
    head: str, setting: Setting, trained: Params, options: dict[str, Any]
) -> optax.GradientTransformation:
    name = "lm_head" if "lm_head" in trained else "embed"
    return _optimizer(head, name, setting, models.head_of(trained).shape[1], options)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames=("trained", "state"))
def _step(
    shape: Shape,
    head: str,
    setting: Setting,
    options: dict[str, float],
    frozen: Params,
    batch: Batches,
    trained: Params,
    state: Any,
) -> tuple[Params, Any]:
    grads = jax.grad(lambda x: _losses(shape, frozen | x, batch).mean())(trained)
    updates, state = _built(head, setting, trained, options).update(grads, state, trained)
    return optax.apply_updates(trained, updates), state


def _with_vocabulary_cut(
    params: Params, parts: list[np.ndarray], size: int
) -> tuple[Params, list[np.ndarray]]:
    """Keeps the tokens that the run meets, and fills up with the lowest ids, which are common."""
    used = np.isin(np.arange(len(models.head_of(params))), np.concatenate(parts, axis=None))
    assert used.sum() <= size
    kept = np.sort(np.argsort(~used, kind="stable")[:size])
    tables = {
        k: jax.tree.map(lambda x: x[kept], params[k]) for k in {"embed", "lm_head"} & {*params}
    }
    return params | tables, [np.searchsorted(kept, part) for part in parts]


def _with_added_tokens(
    head: Array, parts: list[Batches], count: int
) -> tuple[Array, list[Batches]]:
    """The commonest pairs of tokens in the new text become tokens, whose rows start at the mean."""
    train = parts[0].targets.reshape(-1, CONTEXT)
    pairs = collections.Counter(zip(train[:, :-1].ravel(), train[:, 1:].ravel(), strict=True))
    merged = [part.targets.copy() for part in parts]
    for i, ((first, second), _) in enumerate(pairs.most_common(count)):
        for part, targets in zip(parts[:2], merged, strict=False):
            found = (part.targets[..., :-1] == first) & (part.targets[..., 1:] == second)
            targets[..., :-1][found] = len(head) + i
    grown = jnp.concatenate([head, jnp.tile(head.mean(0), (count, 1))])
    return grown, [part._replace(targets=x) for part, x in zip(parts, merged, strict=True)]


@functools.lru_cache(1)
def _prepared(setting: Setting, seed: int) -> tuple[Shape, Params, list[Batches], list[np.ndarray]]:
    """The model; training batches and held-out new and old text; and its losses on the last two."""
    (shape, params), half = models.load(setting.model), int(not is_tuning(seed))
    new, old = (texts.load(text, setting.model, CONTEXT) for text in (setting.text, "news"))
    held_out = (x.sample(half, EVAL_TOKENS) for x in (new, old))
    tokens = [new.batches(seed, setting.steps, SEQUENCES)]
    tokens += [x.reshape(-1, _EVAL_SEQUENCES, CONTEXT + 1) for x in held_out]
    if setting.vocabulary:
        params, tokens = _with_vocabulary_cut(params, tokens, setting.vocabulary)
    parts = [Batches(x[..., :-1], x[..., 1:]) for x in tokens]
    if setting.rounded:
        name = "lm_head" if "lm_head" in params else "embed"
        params = params | {
            name: jax.tree.map(lambda x: jax.lax.reduce_precision(x, 8, 7), params[name])
        }
    if setting.trained == "head":
        hidden = (
            np.stack([_jitted_hidden(shape, params, x) for x in part.inputs]) for part in parts
        )
        parts = [part._replace(inputs=x) for part, x in zip(parts, hidden, strict=True)]
        head = models.head_of(params)
        if setting.added:
            head, parts = _with_added_tokens(head, parts, setting.added)
        params = {"lm_head": {"weight": head}}
    return shape, params, parts, [_evaluate(shape, params, part) for part in parts[1:]]


def fine_tune(setting: Setting, run: Run) -> dict[str, float]:
    """The change of the held-out loss on the new text, and on the old one, which is forgetting."""
    shape, params, (train, new, old), (new_before, old_before) = _prepared(setting, run.seed)
    name, options = "lm_head" if "lm_head" in params else "embed", dict(run.options)
    trained = dict(params) if setting.trained == "all" else {}
    trained[name] = optax.tree.cast(params[name], run.dtype)
    if setting.trained == "lora":
        trained["adapters"] = models.new_adapters(params, run.seed)
    frozen = {key: x for key, x in params.items() if key not in trained}
    trained = jax.tree.map(jnp.copy, trained)
    state = _built(run.head, setting, trained, options).init(trained)
    for batch in zip(*train, strict=True):
        inputs = options, frozen, Batches(*batch), trained, state
        trained, state = jax.block_until_ready(_step(shape, run.head, setting, *inputs))

    losses, forgotten = (_evaluate(shape, frozen | trained, part) for part in (new, old))
    found = {
        "before": new_before.mean(),
        "loss": (losses - new_before).mean(),
        "forgetting": (forgotten - old_before).mean(),
        "state": sum(x.nbytes for x in jax.tree.leaves(state)),
    }
    if setting.added:
        added = new.targets.ravel() >= len(models.head_of(params)) - setting.added
        found |= {"added_before": new_before[added].mean(), "added": losses[added].mean()}
    return {key: float(f"{x:.6g}") for key, x in found.items()}
