"""Tries the user's optimizer on a stand-in for the head, and refuses what that cannot carry over.

This runs once for each optimizer and model.
"""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hilbert_head._core.leaves import Leaf, named_leaves, path_of
from hilbert_head._model import stand_in
from hilbert_head._model.stand_in import DECAY, FAULT, NORM, PACE, PULSE
from hilbert_head._model.trial import Arrays, Experiment, Trial

# The first steps of a run, and then later ones, since a warm-up or a schedule can hide anything.
_STEPS = [*range(32), *(2**n for n in range(5, 21))]
_OUTSIDE = (
    "Move that out of body and around with_paced_head, where it acts on the head too. Or, to keep "
    "it from the head, use optax.partition({'head': hilbert_head.paced(learning_rate), 'body': "
    "body}, hilbert_head.head_labels)."
)


class Treatment(NamedTuple):
    """How the optimizer treats one head, and so what must be read from its stand-in.

    Attributes:
        shape: The stand-in's. It is the head's own if a mask or a label goes by size.
        decays: Whether the update depends on the weights.
        watches: Whether the norm of the head's gradient, or a NaN in it, changes anything.
        cleans: Whether a NaN in the gradient is replaced, as `optax.zero_nans` does it.
        moment: The path of a state that is proportional to a power of the clipped gradient. It is
            "" if the update itself is, and None if nothing is.
        power: That power, 1 or 2.
        rates: The paths of the learning rates in the state, which may change during a run.
        clocks: The paths of the counts at which its schedules are read.
        alone: Whether the optimizer is `optax.set_to_zero`, so that only the head is to train.
    """

    shape: tuple[int, ...]
    decays: bool = False
    watches: bool = False
    cleans: bool = False
    moment: str | None = None
    power: int = 1
    rates: Sequence[str] = ()
    clocks: Sequence[str] = ()
    alone: bool = False


def _close(found: Any, wanted: Any) -> bool:
    """With room for a state in bfloat16."""
    return bool(np.allclose(np.float64(found), np.float64(wanted), rtol=0.03, atol=0))


def _refuse(problem: str, remedy: str = _OUTSIDE) -> NoReturn:
    raise ValueError(f"with_paced_head cannot do for the head what body does: {problem}. {remedy}")


def _trials(body: Any, params: optax.Params, head: Leaf) -> list[Trial]:
    """Two sizes of stand-in. Both are the head's own if the optimizer tells the sizes apart."""

    def attempt(shape: tuple[int, ...]) -> Trial | Exception:
        try:
            return Trial(body, params, head, shape)
        except Exception as error:  # The user's code may raise anything.
            return error

    def behaviour(trial: Trial) -> tuple:
        return trial.slots, trial.inputs_of(update=True) & {"grad", "weights"}

    real, small = attempt(head.shape), attempt(stand_in.SHAPES[0])
    if isinstance(small, Exception):
        raise ValueError(
            f"with_paced_head shows body a small stand-in for {head}, on which it failed with "
            f"{small!r}. If body needs the real head, its devices or a line search: {_OUTSIDE}"
        ) from small
    if small.outputs[0].shape != small.shape:
        _refuse("it treats the head's rows differently")
    # A partition may have no group for the real head, if it was written to be wrapped.
    if isinstance(real, Trial) and min(head.shape) > 4 and behaviour(real) != behaviour(small):
        return [real, real]
    large = Trial(body, params, head, stand_in.SHAPES[1])
    if any(small.outputs[1][x].shape != large.outputs[1][x].shape for x in small.shared):
        _refuse("it keeps the state of all parameters in one array")
    return [small, large]


def _check_structure(trial: Trial) -> None:
    if trial.nodes(optax.MultiStepsState, optax.ApplyEvery):
        _refuse("it accumulates gradients", "Write optax.MultiSteps(with_paced_head(...), steps).")
    if trial.inputs_of(rest=True).intersection(trial.slots):
        _refuse("its step size depends on its state for the head, as after clipping its updates")
    if rates := list(filter(stand_in.is_rate, trial.extra)):
        _refuse(f"it scales its updates by the argument {rates[0]}")


def _check_decay(small: Experiment, large: Experiment) -> None:
    """An entry with no gradient must shrink by its weight times the stand-in's reading."""
    state: Arrays = {}
    weights = {DECAY: 1.0, FAULT: -3.0, NORM: 2.0}
    for step in _STEPS:
        shared = {path: x for path, x in state.items() if path in small.trial.shared}
        reading = small(step, {PACE: PULSE, NORM: 0.25}, {DECAY: 1.0}, shared)[""][DECAY]
        state = large(step, {NORM: 0.5 ** (step % 5)}, weights, state)
        if not _close([state[""][DECAY], state[""][FAULT]], [reading, -3 * reading]):
            _refuse(
                "its decay is not decoupled, as with LAMB, an L2 term or a schedule-free optimizer",
                "Pass weight_decay=, which gives the head AdamW's decay instead. It may be 0.",
            )


def _check_rate(run: Experiment, rates: list[float], learning_rate: optax.Schedule) -> None:
    """The head has a learning rate of its own, so a stage after a whole optimizer would be lost."""

    def has_later_stage(keys: tuple[Any, ...], node: Any) -> bool:
        """A chain's state is a plain tuple. A stage that stores its factor is honoured."""
        stages, path = list(enumerate(node)) if type(node) is tuple else [], path_of(keys)
        return any(
            type(stage) is tuple
            and run.trial.has_slots(f"{path}/{i}/".lstrip("/"))
            and any(len(jax.tree.leaves(later)) <= 1 for later in node[i + 1 :])
            for i, stage in stages
        )

    nodes = jax.tree.leaves_with_path(run.trial.layout, has_later_stage, is_leaf_takes_path=True)
    injected = any(isinstance(x, jax.core.Tracer) for x in run.trial.traced.consts)
    if any(type(node) is tuple for _, node in nodes) and not injected:
        for step, rate in zip(_STEPS, rates, strict=True):
            own = learning_rate(jnp.int32(step))
            if rate and not isinstance(own, jax.core.Tracer) and not _close(rate, own):
                _refuse(f"a later stage scales its step to {rate:.3g}, and the head's is {own:.3g}")


def _check_rhythm(run: Experiment) -> bool:
    """Whether the head moves in a run's first steps. The stand-in must move on the same ones."""
    state: Arrays = {}
    moves = []
    for step in range(32):
        shared = {path: x for path, x in state.items() if path in run.trial.shared}
        shown, state = (run(step, {PACE: 2.0**-10}, {}, x) for x in (shared, state))
        moves.append(bool(state[""][PACE]))
        if moves[-1] != bool(shown[""][PACE]):
            _refuse("whether it moves the head depends on the head's earlier gradients")
    if sum(now and not before for before, now in itertools.pairwise(moves)) > 2:
        _refuse("it updates only every few steps")
    return any(moves)


def _moment(run: Experiment, step: int) -> tuple[str | None, int]:
    once, twice = (run(step, {PACE: scale * PULSE}, {}) for scale in (1, 2))
    slots = [x for x in run.trial.slots if once[x].shape == run.trial.shape]
    for path, power in ((path, power) for path in [*slots, ""] for power in (1, 2)):
        if once[path][PACE] and _close(twice[path][PACE], 2**power * once[path][PACE]):
            return path, power
    return None, 1


def _clips(small: Experiment, large: Experiment, step: int, moment: str, power: int) -> bool:
    """Whether a large gradient is scaled down. It raises unless that goes by the norm alone."""
    factors = []
    for run in (small, large):
        calm, hit = (run(step, {PACE: PULSE, NORM: n}, {})[moment] for n in (0, 2.0**16))
        factors.append(np.float64(hit[PACE]) / np.float64(calm[PACE]))
        evenly = _close(np.float64(hit[NORM]) * (PULSE / 2.0**16) ** power, hit[PACE])
        # An update, unlike a moment, may saturate although nothing was clipped.
        if not (evenly or moment == "") or not _close(factors[-1], factors[0]):
            _refuse("it clips the gradient by entry, by row or by its RMS, and not by its norm")
    return not _close(factors[0], 1)


def _rates(trial: Trial) -> list[str]:
    """The learning rates in the state, and what decides their next change, as on a plateau."""
    leaves = [x for x in named_leaves(trial.layout) if x.path in trial.shared and x.shape == ()]
    scalars = [x for x in leaves if jnp.issubdtype(x.value.dtype, jnp.floating)]
    injected = [x for x in scalars if x.layer.endswith("hyperparams")]
    named = [x for x in scalars if x.name in ("scale", "learning_rate", "lr") and x not in injected]
    rates = [x for x in injected if stand_in.is_rate(x.name)]
    return [x.path for x in scalars if x in rates or x.layer in {y.layer for y in named}]


def _probe(
    body: Any, params: optax.Params, head: Leaf, learning_rate: optax.Schedule, own_decay: bool
) -> Treatment:
    trials = _trials(body, params, head)
    trial, inputs = trials[0], trials[0].inputs_of(update=True)
    if not inputs and trial.layout == optax.EmptyState():
        return Treatment(trial.shape, alone=True)
    _check_structure(trial)
    small, large = map(Experiment, trials)
    if any(small(step, {}, {})[""].any() for step in _STEPS):
        _refuse("it adds noise")

    # A gradient of this size is far above Adam's ε, and below any clip.
    rates = [abs(float(small(step, {PACE: 2.0**-10}, {})[""][PACE])) for step in _STEPS]
    moved = _check_rhythm(small)
    # A mask that stops the head is meant to. An optimizer that moves nothing at all is a mistake.
    idle = not (any(rates) or moved or trial.nodes(optax.MaskedState))
    own = [learning_rate(jnp.int32(step)) for step in _STEPS] if idle else []
    if any(not isinstance(x, jax.core.Tracer) and x for x in own):
        _refuse(
            "it never moves the head, so nothing would be trained",
            "Give body its learning rate. To train the head alone, wrap optax.set_to_zero().",
        )
    _check_rate(small, rates, learning_rate)
    decays = "weights" in inputs and not own_decay
    if not own_decay:
        _check_decay(small, large)

    busiest = _STEPS[int(np.argmax(rates))]
    moment, power = _moment(small, busiest)
    clips = moment is not None and _clips(small, large, busiest, moment, power)
    spoilt = small(busiest, {PACE: PULSE, FAULT: np.nan}, {})[""]
    guards = "grad" in inputs and bool(np.isfinite(spoilt).all())
    watches = clips or guards or "grad" in trial.inputs_of(rest=True)
    cleans = guards and bool(spoilt[PACE])
    return Treatment(
        trial.shape, decays, watches, cleans, moment, power, _rates(trial), trial.clocks
    )


def treatment(
    body: Any, params: optax.Params, head: Leaf, learning_rate: optax.Schedule, *, own_decay: bool
) -> Treatment:
    """How `body` treats `head`. With `own_decay`, the head does not need the body's decay."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), params)
    # The caller may be inside `jit`, `shard_map` or a mesh. JAX keeps those for each thread, so a
    # new one computes plain values on one device.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_probe, body, shapes, head, learning_rate, own_decay).result()
