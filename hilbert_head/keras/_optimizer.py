"""The Keras optimizer that trains the heads with `lean` or `paced`, and saves and loads."""

import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import optax
from keras.optimizers import LossScaleOptimizer
from keras.src.utils.naming import auto_name

from hilbert_head._core.leaves import Leaf, named_leaves, with_leaves
from hilbert_head._model.routing.partition import LOGGER
from hilbert_head._optimizers.lean import lean
from hilbert_head._optimizers.paced import paced
from hilbert_head.keras import _old_files
from hilbert_head.keras._heads import Ambiguous, Peers, Variables, position

# Saved models hold these keys. One that holds none is from before there was a choice.
RULES: dict[str, Callable[..., optax.GradientTransformation]] = {"lean": lean, "paced": paced}


@keras.saving.register_keras_serializable("hilbert_head")
class PacedHead(keras.optimizers.Optimizer):
    """What `with_lean_head` and `with_paced_head` return. Saved models name this class.

    Keras's base class accumulates, clips and averages. This then hands each gradient to the body's
    optimizer or to the heads' rule, and keeps the state of both among its own variables.
    """

    def __init__(
        self,
        body: keras.optimizers.Optimizer,
        heads: list[str],
        options: dict[str, Any],
        learning_rate_factor: float,
        learning_rate: Any,
        rule: str = "paced",
        positions: list[int | None] | None = None,
        peers: list[Peers] | None = None,
        model: keras.Model | None = None,
        **shared: Any,
    ) -> None:
        if rule not in RULES:
            raise ValueError(f"This model's head is trained by {rule!r}. Upgrade hilbert_head.")
        name = shared.pop("name", None) or auto_name(f"{rule}_head")  # Keras's warnings show it.
        super().__init__(learning_rate, name=name, **shared)
        # Keras walks plain attributes when it saves, and would store the body's state twice.
        self._parts = types.SimpleNamespace(
            body=body,
            paths=heads,
            rule=rule,
            call=f"with_{rule}_head",
            options=options,
            factor=learning_rate_factor,
            peers=peers,
            model=model,  # A loaded optimizer has none.
            heads={},  # The trainable ones, by their paths in `paths`.
            state=[],
            ambiguous=False,
            positions=None,  # Where the heads are among the variables that this was built on.
            saved_positions=positions,
            is_old_file=peers is None,
        )

    def exclude_from_weight_decay(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"Call exclude_from_weight_decay on the input of {self._parts.call}.")

    def build(self, variables: Variables) -> None:
        if self.built:
            return
        heads = self._find(variables)
        super().build(variables)
        self._parts.trainable = [x for x in variables if x.trainable]
        self._split(heads)

    def _find(self, variables: Variables) -> list[keras.Variable | None]:
        """Each head, or None where it is not trainable. The list is empty if that is unclear."""
        parts = self._parts
        if parts.is_old_file:
            return _old_files.by_name(parts.paths, variables)
        if parts.model is None:
            try:
                return [peers.find(variables) for peers in parts.peers]
            except Ambiguous:
                return []
        heads = [peers.variables[peers.index] for peers in parts.peers]
        left_out = [x for x in heads if position(x, variables) is None]
        for head in left_out:
            if position(head, parts.model.trainable_variables) is not None:
                raise ValueError(
                    f"The head {head.path!r} is trainable, but is not among the optimizer's "
                    f"variables. Give {parts.call} the model that you compile."
                )
        return [x if position(x, left_out) is None else None for x in heads]

    def _split(self, heads: Sequence[keras.Variable | None]) -> None:
        """Makes the rule's state for these heads, and the body's for the other variables."""
        parts, variables = self._parts, self._trainable_variables
        if parts.body.built:
            for variable in parts.body.variables + parts.state:
                self._untrack_variable(variable)
            parts.body = type(parts.body).from_config(parts.body.get_config())
        parts.ambiguous = not heads
        if parts.is_old_file:
            parts.peers = _old_files.peers(heads, parts.paths, variables)
        pairs = list(zip(parts.paths, heads or [None] * len(parts.paths), strict=True))
        parts.heads = {path: x for path, x in pairs if x is not None}
        parts.positions = [position(x, variables) for _, x in pairs]
        if heads and (frozen := [path for path, x in pairs if x is None]):
            LOGGER.info(f"{parts.rule} does not train {frozen}: frozen, quantized or given LoRA.")

        parts.body.build([x for i, x in enumerate(variables) if i not in parts.positions])
        for variable in parts.body.variables:
            self._track_variable(variable)
        shapes = {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in parts.heads.items()}
        init = RULES[parts.rule](1.0, **parts.options).init
        parts.layout = jax.eval_shape(init, shapes) if shapes else None
        parts.state = [self._state_variable(leaf) for leaf in named_leaves(parts.layout)]

    def _state_variable(self, leaf: Leaf) -> keras.Variable:
        """Both rules start from zeros. `paced`'s V × d state is sharded like the head."""
        head = self._parts.heads.get(leaf.path.removeprefix("debt/"))
        name, layout = f"head_{leaf.path.replace('/', '_')}", getattr(head, "_layout", None)
        return self.add_variable(leaf.shape, dtype=leaf.value.dtype.name, layout=layout, name=name)

    @property
    def head_state(self) -> optax.OptState:
        """The state of `lean` or `paced`, for `hilbert_head.read_geometry`."""
        if not self.built:
            raise AttributeError("The optimizer has no state until it is built, as `fit` does.")
        if not self._parts.heads:
            raise AttributeError(
                f"The head {self._parts.paths[0]!r} has no state, since it was not found among the "
                "trainable variables. Make it trainable, and compile with a new "
                f"{self._parts.call}."
            )
        return with_leaves(self._parts.layout, (x.value for x in self._parts.state))

    def stateless_apply(self, *args: Any, **kwargs: Any) -> Any:
        # `fit` passes bare arrays, and Keras checks only how many there are.
        if self.built and (frozen := [x.path for x in self._parts.trainable if not x.trainable]):
            raise ValueError(
                f"{frozen[0]!r} was frozen after the optimizer was built, so another variable "
                f"would get its state. After freezing, compile with a new {self._parts.call}."
            )
        return super().stateless_apply(*args, **kwargs)

    def _backend_update_step(
        self, grads: Sequence[Any], variables: Variables, learning_rate: Any
    ) -> None:
        parts, pairs = self._parts, list(zip(grads, variables, strict=True))
        if parts.ambiguous:
            raise ValueError(
                f"Cannot tell whether the head {parts.paths[0]!r} is among this loaded model's "
                "trainable variables, or which it is. Load the model again with compile=False, and "
                f"compile it with a new {parts.call}, or a plain optimizer if the head is frozen."
            )
        learning_rate = keras.ops.convert_to_tensor(learning_rate, "float32")
        paths = {id(x): path for path, x in parts.heads.items()}
        if of_body := [(grad, x) for grad, x in pairs if id(x) not in paths]:
            parts.body.learning_rate = learning_rate
            # Its public `apply` would impose the variables' constraints, as ours does later.
            parts.body._backend_apply_gradients(*map(list, zip(*of_body, strict=True)))
            parts.body._iterations.assign_add(1)
        if of_heads := {paths[id(x)]: grad for grad, x in pairs if id(x) in paths}:
            tx = RULES[parts.rule](parts.factor * learning_rate, **parts.options)
            values = {path: x.value for path, x in parts.heads.items()}
            updates, state = tx.update(of_heads, self.head_state, values)
            for path, update in updates.items():
                self.assign_add(parts.heads[path], update)
            for variable, value in zip(parts.state, jax.tree.leaves(state), strict=True):
                self.assign(variable, value)

    def load_own_variables(self, store: Any) -> None:
        if self._accepts(store) or len(store.keys()) != len(self.variables):
            super().load_own_variables(store)  # It warns if the numbers differ.
        else:
            warnings.warn(
                f"Skipping variable loading for optimizer '{self.name}', because it was built on "
                "other variables than those that are trainable now.",
                stacklevel=2,
            )
        if self.built:  # A later file has nothing to do with the config that made this.
            self._parts.saved_positions, self._parts.is_old_file = None, False

    def _accepts(self, store: Any, skip: int = 0) -> bool:
        """Whether the stored variables, after the first `skip`, are this optimizer's."""
        shapes = [store[str(i)].shape for i in range(skip, len(store.keys()))]
        if self.built and self._parts.is_old_file and not self._fits(shapes):
            self._reread_old_file(shapes)
        if self.built and any([x.were_mistaken() for x in self._parts.peers or ()]):
            self._split([])
        return self._fits(shapes)

    def _fits(self, shapes: list[tuple[int, ...]]) -> bool:
        in_place = self._parts.saved_positions in (None, self._parts.positions)
        return in_place and shapes == [x.shape for x in self.variables]

    def _reread_old_file(self, shapes: list[tuple[int, ...]]) -> None:
        """An old file's names can mislead, so the shapes of its state have the last word."""
        parts, variables = self._parts, self._trainable_variables
        named, state = list(parts.heads.values()), [x.shape for x in parts.state]
        was_unbuilt = not any(shapes)
        for heads, is_obvious in _old_files.guesses(parts.paths, parts.saved_positions, variables):
            self._split(heads)
            if self._fits(shapes) or (was_unbuilt and is_obvious):
                found = [x.path for x in heads]
                LOGGER.warning(f"The file calls its heads {parts.paths}. They are now {found}.")
                return
        self._split(named if was_unbuilt or shapes[-len(state) :] == state else [])

    def get_config(self) -> dict[str, Any]:
        parts = self._parts
        return super().get_config() | {
            "body": keras.optimizers.serialize(parts.body),
            "heads": parts.paths,
            "positions": parts.positions if self.built else parts.saved_positions,
            "peers": parts.peers and [x.get_config() for x in parts.peers],
            "rule": parts.rule,
            "options": parts.options,
            "learning_rate_factor": parts.factor,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "PacedHead":
        body = keras.optimizers.deserialize(config["body"], custom_objects)
        peers = [Peers(**x) for x in config.get("peers") or ()] or None
        return super().from_config(config | {"body": body, "peers": peers}, custom_objects)


def _load_with_loss_scale(
    optimizer: LossScaleOptimizer, store: Any, load: Any = LossScaleOptimizer.load_own_variables
) -> None:
    inner = optimizer.inner_optimizer
    if not isinstance(inner, PacedHead) or inner._accepts(store, skip=len(optimizer._variables)):
        load(optimizer, store)


# Under `mixed_float16`, `compile` wraps any optimizer in this class. It forwards no attributes, and
# assigns the inner optimizer's variables itself, before that one can refuse them.
LossScaleOptimizer.load_own_variables = _load_with_loss_scale
LossScaleOptimizer.head_state = property(lambda x: x.inner_optimizer.head_state)
