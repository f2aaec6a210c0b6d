"""Runs a whole model's optimizer on one head alone, without the model or its state.

The other parameters are traced as zeros, and whatever the head's results do not need is dropped.
The optimizer's arrays for the head are called its slots.
"""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from hilbert_head._core.leaves import Leaf, named_leaves
from hilbert_head._model import stand_in
from hilbert_head._model.trees import by_path

Arrays = dict[str, Any]  # By their paths in the optimizer's state.


class Trial:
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
        arrays = by_path(state)
        return {path: arrays[path] for path in self.slots + self.shared}

    def fresh(self, weights: Any) -> Arrays:
        return self._own(self.body.init(self._tree(weights)))

    def step(self, grad: Any, weights: Any, own: Arrays) -> tuple[Any, Arrays, Any]:
        """The head's update, the new state, and the other parameters' updates."""
        state = stand_in.replaced(self.body.init(self._tree(weights)), own)
        updates, state = self.body.update(
            self._tree(grad), state, self._tree(weights), **self.extra
        )
        others = by_path(updates)
        return others.pop(self.head.path), self._own(state), others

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


class Experiment:
    """Runs a `Trial`, on matrices that are given by their entries."""

    def __init__(self, trial: Trial) -> None:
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
