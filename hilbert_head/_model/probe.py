"""Tries the user's optimizer on a stand-in for the head, and refuses what that cannot carry over.

This runs once for each optimizer and model. It never allocates the model or its state: the other
parameters are traced as zeros, which the compiler then drops.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from hilbert_head._core.leaves import Leaf, named_leaves, path_of
from hilbert_head._model import stand_in
from hilbert_head._model.stand_in import DECAY, FAULT, NORM, PACE, PULSE

Arrays = dict[str, Any]  # By their paths in the optimizer's state.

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


class _Trial:
    """The optimizer as a function of one head alone, of any shape."""

    def __init__(self, body: Any, params: optax.Params, head: Leaf, shape: tuple[int, ...]) -> None:
        self.body, self.head, self.shape, self.extra = body, head, shape, dict[str, float]()
        self.params = stand_in.replaced(params, {head.path: jax.ShapeDtypeStruct(shape, "float32")})
        self.layout = jax.eval_shape(body.init, self.params)
        owners = stand_in.owners(self.layout, {x.path for x in named_leaves(params)})
        self.slots = [path for path, x in owners.items() if x and x[0] == head.path]
        self.shared = [path for path, x in owners.items() if x is None]
        # A schedule counts steps, and unlike Adam it keeps nothing for each parameter.
        counts = [path for path in self.shared if path.split("/")[-1] == "count"]
        self.clocks = [x for x in counts if not self.has_slots(x.removesuffix("count"))]
        self.traced, self.outputs = self._trace()

    def has_slots(self, prefix: str) -> bool:
        return any(path.startswith(prefix) for path in self.slots)

    def _tree(self, head: Any) -> optax.Params:
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.params)
        return stand_in.replaced(zeros, {self.head.path: head})

    def _own(self, state: optax.OptState) -> Arrays:
        arrays = {x.path: x.value for x in named_leaves(state)}
        return {path: arrays[path] for path in self.slots + self.shared}

    def fresh(self, weights: Any) -> Arrays:
        return self._own(self.body.init(self._tree(weights)))

    def step(self, grad: Any, weights: Any, own: Arrays) -> tuple[Any, Arrays, Any]:
        """The head's update, the new state, and the other parameters' updates."""
        state = stand_in.replaced(self.body.init(self._tree(weights)), own)
        updates, state = self.body.update(
            self._tree(grad), state, self._tree(weights), **self.extra
        )
        by_path = {x.path: x.value for x in named_leaves(updates)}
        return by_path.pop(self.head.path), self._own(state), by_path

    def _trace(self) -> tuple[Any, Any]:
        array = jax.ShapeDtypeStruct(self.shape, "float32")
        try:
            trace = jax.make_jaxpr(self.step, return_shape=True)
            return trace(array, array, self._own(self.layout))
        except (TypeError, KeyError, ValueError) as error:
            # An optimizer may need more keywords, such as the loss, and only its error names them.
            wanted = re.findall(r"(?:^|keyword-only arguments?: )'(\w+)'", str(error))
            wanted += re.findall(r"\bloss\b", str(error).lower())
            if not wanted or wanted[0] in self.extra:
                raise
            self.extra[wanted[0]] = 1.0
            return self._trace()

    def inputs_of(self, *, update: bool = False, rest: bool = False) -> set[str]:
        """What the head's `update` is computed from, or the `rest` that a real step keeps."""
        _, own, others = self.outputs
        wanted = update, {x: rest and x in self.shared for x in own}, dict.fromkeys(others, rest)
        used = dce_jaxpr(self.traced.jaxpr, jax.tree.leaves(wanted))[1]
        names = ["grad", "weights", *sorted(own)]
        return {name for name, x in zip(names, used[-len(names) :], strict=True) if x}

    def nodes(self, *classes: type) -> list[Leaf]:
        found = named_leaves(self.layout, lambda node: isinstance(node, classes))
        return [x for x in found if isinstance(x.value, classes)]


def _compiled(traced: Any, outputs: Any) -> Callable[..., Any]:
    """A function that gives the first `outputs` of a trace, and computes nothing else."""
    # An injected hyperparameter may be traced, and then has no value. Any will do.
    consts = [
        np.full(x.shape, 0.5 if jnp.issubdtype(x.dtype, jnp.floating) else 1, x.dtype)
        if isinstance(x, jax.core.Tracer)
        else x
        for x in traced.consts
    ]
    leaves, structure = jax.tree.flatten(outputs)
    wanted = [i < len(leaves) for i in range(len(traced.out_avals))]
    jaxpr = dce_jaxpr(traced.jaxpr, wanted, instantiate=True)[0]
    run = jax.jit(lambda *args: jax.core.eval_jaxpr(jaxpr, consts, *jax.tree.leaves(args)))
    return lambda *args: jax.tree.unflatten(structure, run(*args))


class _Experiment:
    """Runs a `_Trial`, on matrices that are given by their entries."""

    def __init__(self, trial: _Trial) -> None:
        self.trial, zeros = trial, np.zeros(trial.shape, "float32")
        self._fresh = _compiled(*jax.make_jaxpr(trial.fresh, return_shape=True)(zeros))
        self._step = _compiled(trial.traced, trial.outputs[:2])

    def _matrix(self, entries: dict) -> np.ndarray:
        found = np.zeros(self.trial.shape, "float32")
        for index, value in entries.items():
            found[index] = value
        return found

    def __call__(self, step: int, grad: dict, weights: dict, state: Arrays | None = None) -> Arrays:
        """The state after one step, with the update under "". Any schedule is read at `step`."""
        fresh, clocks = self._fresh(self._matrix(weights)), self.trial.clocks
        state = {path: (state or fresh).get(path, x) for path, x in fresh.items()}
        state |= dict.fromkeys(clocks, np.int32(step))
        update, state = self._step(self._matrix(grad), self._matrix(weights), state)
        return jax.tree.map(_on_host, state | {"": update})


def _on_host(x: jax.Array) -> Any:
    return x if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray(x)


def _close(found: Any, wanted: Any) -> bool:
    """With room for a state in bfloat16."""
    return bool(np.allclose(np.float64(found), np.float64(wanted), rtol=0.03, atol=0))


def _refuse(problem: str, remedy: str = _OUTSIDE) -> NoReturn:
    raise ValueError(f"with_paced_head cannot do for the head what body does: {problem}. {remedy}")


def _trials(body: Any, params: optax.Params, head: Leaf) -> list[_Trial]:
    """Two sizes of stand-in. Both are the head's own if the optimizer tells the sizes apart."""

    def attempt(shape: tuple[int, ...]) -> _Trial | Exception:
        try:
            return _Trial(body, params, head, shape)
        except Exception as error:  # The user's code may raise anything.
            return error

    def behaviour(trial: _Trial) -> tuple:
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
    if isinstance(real, _Trial) and min(head.shape) > 4 and behaviour(real) != behaviour(small):
        return [real, real]
    large = _Trial(body, params, head, stand_in.SHAPES[1])
    if any(small.outputs[1][x].shape != large.outputs[1][x].shape for x in small.shared):
        _refuse("it keeps the state of all parameters in one array")
    return [small, large]


def _check_structure(trial: _Trial) -> None:
    if trial.nodes(optax.MultiStepsState, optax.ApplyEvery):
        _refuse("it accumulates gradients", "Write optax.MultiSteps(with_paced_head(...), steps).")
    if trial.inputs_of(rest=True).intersection(trial.slots):
        _refuse("its step size depends on its state for the head, as after clipping its updates")
    if rates := list(filter(stand_in.is_rate, trial.extra)):
        _refuse(f"it scales its updates by the argument {rates[0]}")


def _check_decay(small: _Experiment, large: _Experiment) -> None:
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


def _check_rate(run: _Experiment, rates: list[float], learning_rate: optax.Schedule) -> None:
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


def _check_rhythm(run: _Experiment) -> bool:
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


def _moment(run: _Experiment, step: int) -> tuple[str | None, int]:
    once, twice = (run(step, {PACE: scale * PULSE}, {}) for scale in (1, 2))
    slots = [x for x in run.trial.slots if once[x].shape == run.trial.shape]
    for path, power in ((path, power) for path in [*slots, ""] for power in (1, 2)):
        if once[path][PACE] and _close(twice[path][PACE], 2**power * once[path][PACE]):
            return path, power
    return None, 1


def _clips(small: _Experiment, large: _Experiment, step: int, moment: str, power: int) -> bool:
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


def _rates(trial: _Trial) -> list[str]:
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
    small, large = map(_Experiment, trials)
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
