"""Runs the user's optimizer with a stand-in for each head, and reads what it did to them."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from hilbert_head._core.numerics import compute_dtype
from hilbert_head._core.transform import Pace
from hilbert_head._model import stand_in
from hilbert_head._model.probe import Treatment
from hilbert_head._model.stand_in import DECAY, FAULT, NORM, PACE, PULSE
from hilbert_head._model.trees import by_path

Treatments = dict[str, Treatment]  # By the head's path.


def _weights(heads: Treatments, tree: optax.Params) -> optax.Params:
    """`tree`, with the stand-ins' weights in the heads' places."""
    real = by_path(tree)
    weights = {
        path: stand_in.matrix(x.shape, real[path].dtype, {DECAY: float(x.decays)})
        for path, x in heads.items()
    }
    return stand_in.replaced(tree, weights)


def _gradient(head: Treatment, grad: Array, *, calm: bool) -> Array:
    entries: dict[tuple[int, int], Any] = {PACE: PULSE}
    if head.watches and not calm:
        wide = grad.astype(compute_dtype(grad))
        finite = jnp.isfinite(wide)
        entries[NORM] = jnp.sqrt(jnp.sum(jnp.where(finite, wide, 0) ** 2))
        entries[FAULT] = jnp.sum(jnp.where(finite, 0, wide))
    return stand_in.matrix(head.shape, grad.dtype, entries)


def init(body: Any, heads: Treatments, params: optax.Params) -> optax.OptState:
    """The optimizer's state, in which the heads are masked."""
    state = body.init(_weights(heads, params))
    owners = stand_in.owners(state, by_path(params)).values()
    return stand_in.masked(state, {x[1] for x in owners if x and x[0] in heads})


def _ratio(x: Array, usual: Array) -> Array:
    x, usual = x[PACE].astype(jnp.float32), usual[PACE].astype(jnp.float32)
    return jnp.where((usual == 0) | (x == usual), 1, x / jnp.where(usual == 0, 1, usual))


def update(
    body: Any,
    heads: Treatments,
    grads: optax.Updates,
    stored: optax.OptState,
    params: optax.Params | None,
    extra: dict[str, Any],
) -> tuple[optax.Updates, optax.OptState, dict[str, Array], list[Pace]]:
    """The body's updates and new state, and for each head its clipped gradient and its `Pace`."""
    real, fresh = by_path(grads), body.init(_weights(heads, grads))
    weights = None if params is None else _weights(heads, params)
    state = stand_in.filled(stored, fresh)

    def run(state: optax.OptState, *, calm: bool) -> tuple[optax.Updates, optax.OptState]:
        """A calm step has no gradient but the pulse, so nothing in it is clipped."""
        shown = {path: _gradient(x, real[path], calm=calm) for path, x in heads.items()}
        others = jax.tree.map(jnp.zeros_like, grads) if calm else grads
        return body.update(stand_in.replaced(others, shown), state, weights, **extra)

    # Only the stand-ins are read from the calm steps, so the compiler drops all the rest.
    if any(x.watches or x.rates for x in heads.values()):
        calm_steps, calm_moments = map(by_path, run(state, calm=True))
    if rates := {path for x in heads.values() for path in x.rates}:
        initial = {path: x for path, x in by_path(fresh).items() if path in rates}
        usual_steps = by_path(run(stand_in.replaced(state, initial), calm=True)[0])
    # The real step comes last, so that an optimizer which logs as it is traced logs this one.
    updates, new = run(state, calm=False)
    steps, moments = by_path(updates), by_path(new)

    clipped, paces = {}, []
    for path, head in heads.items():
        grad, step = real[path], steps[path]
        if head.cleans:
            grad = jnp.where(jnp.isfinite(grad) | ~jnp.isfinite(step[FAULT]), grad, 0)
        if head.watches and head.moment is not None:
            now, calm = (moments, calm_moments) if head.moment else (steps, calm_steps)
            factor = _ratio(now[head.moment or path], calm[head.moment or path])
            grad *= (factor ** (1 / head.power)).astype(grad.dtype)
        rate = _ratio(calm_steps[path], usual_steps[path]) if rates else 1.0
        clipped[path] = grad
        # A learning rate of zero stops the update too, but then the moments and the clocks advance.
        rests = skipped = (step[PACE] == 0) & (not head.alone)
        if head.moment:
            skipped = moments[head.moment][PACE] == 0
        elif head.clocks:
            skipped &= moments[head.clocks[0]] == by_path(stored)[head.clocks[0]]
        decay = -step[DECAY].astype(jnp.float32) if head.decays else None
        paces.append(Pace(jnp.where(rests, 0, rate), decay, skipped))
    return updates, stand_in.emptied(new, stored), clipped, paces
