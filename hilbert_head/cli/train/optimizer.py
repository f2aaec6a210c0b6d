"""Muon on the body, AdamW on the embedding, and the chosen optimizer on the head."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from msgspec.structs import asdict

import hilbert_head as hh
from hilbert_head.cli.files import InputError
from hilbert_head.cli.train.config import AdamW, Config, Muon

HeadFactory = Callable[[Config], optax.GradientTransformation]
_OURS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "paced": hh.paced,
    "lean": hh.lean,
    "hilbert": hh.hilbert,
    "rownorm": hh.rownorm,
    "sinkhorn": hh.sinkhorn,
}


def schedule(peak: float, config: Config) -> optax.Schedule:
    warmup = int(config.warmup * config.steps)
    return optax.warmup_cosine_decay_schedule(
        peak / (warmup + 1), peak, warmup, config.steps, peak / 10
    )


def _adamw(options: AdamW, config: Config) -> optax.GradientTransformation:
    return optax.adamw(
        schedule(options.learning_rate, config),
        options.beta1,
        options.beta2,
        options.eps,
        weight_decay=options.weight_decay,
    )


def _as_stored(muon: optax.GradientTransformation) -> optax.GradientTransformation:
    """Checkpoints hold a chain of four states, of which older Optax lacks the empty second."""

    def chain(state: Any) -> tuple[Any, ...]:
        return state.inner_states["muon"].inner_state

    def with_gap(state: Any, *gap: Any) -> Any:
        inner = optax.MaskedState((chain(state)[0], *gap, *chain(state)[-2:]))
        return state._replace(inner_states=state.inner_states | {"muon": inner})

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = muon.update(updates, with_gap(state), params)
        return updates, with_gap(state, optax.EmptyState())

    if len(chain(jax.eval_shape(muon.init, jax.ShapeDtypeStruct((2, 2), "float32")))) == 4:
        return muon
    return optax.GradientTransformation(
        lambda p: with_gap(muon.init(p), optax.EmptyState()), update
    )


def _muon(options: Muon, config: Config) -> optax.GradientTransformation:
    def last_two_axes(params: Any) -> Any:
        numbers = optax.contrib.MuonDimensionNumbers
        return jax.tree.map(lambda x: numbers(x.ndim - 2, x.ndim - 1), params)

    muon = optax.contrib.muon(
        schedule(options.learning_rate, config),
        beta=options.beta,
        weight_decay=options.weight_decay,
        muon_weight_dimension_numbers=last_two_axes,
    )
    return _as_stored(muon)


def _keywords(config: Config) -> dict[str, Any]:
    """The head's section of the config holds the keywords of the library's function."""
    options = {k: x for k, x in asdict(getattr(config, config.head)).items() if x is not None}
    return options | {"learning_rate": schedule(options["learning_rate"], config)}


def head_optimizer(config: Config) -> optax.GradientTransformation:
    if config.head == "adamw":
        return _adamw(config.adamw, config)
    if config.head == "muon":
        return _muon(config.muon, config)
    if config.head not in _OURS:
        names = ", ".join([*_OURS, "adamw", "muon"])
        raise InputError(f"There is no head {config.head!r}. Choose from {names}.")
    options = _keywords(config)
    # On a tied model a shift of all rows changes the inputs, so the mean row must stay.
    if config.model.tied and config.head not in ("lean", "sinkhorn"):  # Those never centre.
        options["center"] = False
    return _OURS[config.head](**options)


def build(config: Config, head: HeadFactory | None = None) -> optax.GradientTransformation:
    """`paced` wraps the body's optimizer. Any other `head` is a third group beside its two."""
    groups = {"embedding": _adamw(config.embedding, config), "body": _muon(config.body, config)}

    def of_body(params: Any) -> dict[str, str]:
        return {name: "embedding" if name in ("embed", "lm_head") else "body" for name in params}

    def with_head(params: Any) -> Any:
        # These labels decide the tree that checkpoints store, down to the level at which "embed" is
        # labelled.
        if config.model.tied:
            return hh.head_labels(params, head="embed/embedding")
        return hh.head_labels(params) | {"embed": "embedding"}

    tx: optax.GradientTransformation
    if head is None and config.head == "paced":
        tx = hh.with_paced_head(optax.partition(groups, of_body), **_keywords(config))
    else:
        tx = optax.partition(groups | {"head": (head or head_optimizer)(config)}, with_head)
    return optax.chain(optax.clip_by_global_norm(config.clip), tx)
