"""`paced` on the head of a Keras 3 model, on the JAX backend. It needs the `keras` extra."""

import numbers
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import optax

from hilbert_head._core.leaves import Leaf, named_leaves, with_leaves
from hilbert_head._core.options import number
from hilbert_head._model.find import KEEP_PLAIN, Model, find_heads, read_model
from hilbert_head._model.with_head import LOGGER, describe, layout_for
from hilbert_head._optimizers.paced import paced

__all__ = ["with_paced_head"]

# What applies to all variables together. The wrapper does it, and the body's optimizer must not.
_SHARED = {
    "clipnorm": None,
    "global_clipnorm": None,
    "clipvalue": None,
    "use_ema": False,
    "ema_momentum": 0.99,
    "ema_overwrite_frequency": None,
    "loss_scale_factor": None,
    "gradient_accumulation_steps": None,
}
_CALL = "with_paced_head(..., head={!r})"

# Under `mixed_float16`, `compile` wraps any optimizer in this class, which forwards no attributes.
keras.optimizers.LossScaleOptimizer.head_state = property(lambda x: x.inner_optimizer.head_state)


def with_paced_head(
    optimizer: keras.optimizers.Optimizer,
    model: keras.Model,
    *,
    head: str | Sequence[str] | None = None,
    learning_rate_factor: float = 1.0,
    **options: Any,
) -> keras.optimizers.Optimizer:
    """An optimizer for `model.compile`: `paced` on the head, and `optimizer` on everything else.

    The head takes `optimizer`'s learning rate or schedule, and its weight decay. Under Muon
    they are Adam's, if the head had Adam. Clipping, gradient accumulation, EMA and loss scaling
    cover the whole model, as they did. The head is found and logged as
    `hilbert_head.with_paced_head` does it, and a tied one is not centred. The result's `head_state`
    is what `hilbert_head.read_geometry` reads.

    Import `hilbert_head.keras` before `keras.saving.load_model`, so that Keras knows this class.

    Args:
        optimizer: The optimizer that the model would have had, not yet built. It is copied.
        model: The built model.
        head: The path of the head's variable, or several. By default it is searched for.
        learning_rate_factor: The head's learning rate, as a multiple of the one that it had.
        options: Keywords for `hilbert_head.paced`.

    Returns:
        A Keras optimizer. Its `learning_rate` is the body's, and callbacks may set it.

    References:
        - Somasundaram et al., *Toward a First-Principles Update Geometry for the Language-Model
          Head*, arXiv 2608.22253v2.

    Examples:
        >>> model = keras.Sequential(
        ...     [keras.Input((8,)), keras.layers.Embedding(100, 16), keras.layers.Dense(100)]
        ... )
        >>> optimizer = hh.keras.with_paced_head(keras.optimizers.AdamW(1e-3), model)
        >>> model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    """
    if keras.backend.backend() != "jax":
        raise RuntimeError(
            f"hilbert_head needs Keras's JAX backend, but it is {keras.backend.backend()!r}. Set "
            "KERAS_BACKEND=jax in the environment before Keras is imported."
        )
    _check(optimizer, model)
    number("learning_rate_factor", learning_rate_factor)
    # Frozen variables are read too, so that a frozen head cannot make the model look tied.
    outputs = getattr(model, "_outputs", None) or getattr(model, "outputs", ())
    found = _read(model.weights, [x.shape[-1] for x in outputs if x.shape and x.shape[-1]])
    heads = find_heads(found, head, _CALL)
    variables = {leaf: x for leaf, x in zip(found.leaves, model.weights, strict=True)}
    positions = [_position(variables[leaf], model.trainable_weights) for leaf in heads]
    if len({leaf.path for leaf in heads}) < len(heads):
        raise ValueError(f"Several heads are called {heads[0].path!r}. Name their layers apart.")
    ratio, decay = _rate_and_decay(optimizer, [variables[leaf] for leaf in heads])
    learning_rate_factor *= ratio
    # `paced` multiplies the decay by its own learning rate, and Keras by the body's.
    options = {"weight_decay": decay / (learning_rate_factor or 1)} | options
    options |= layout_for(heads, found, options)
    paced(1.0, **options)  # A bad option should raise now, and not in `fit`.
    if options.get("mu_dtype") is not None:
        options["mu_dtype"] = jnp.dtype(options["mu_dtype"]).name  # A config cannot hold a dtype.

    learning_rate = optimizer._learning_rate  # The property would give a schedule's present value.
    if isinstance(learning_rate, keras.Variable):
        learning_rate = float(learning_rate.numpy())
    of_head = learning_rate_factor * learning_rate if isinstance(learning_rate, float) else None
    LOGGER.info(describe(heads, found, of_head, options))
    shared = {name: getattr(optimizer, name) for name in _SHARED}
    body, paths = _copy_for_the_body(optimizer), [leaf.path for leaf in heads]
    wrapper = PacedHead(
        body, paths, options, learning_rate_factor, learning_rate, positions, **shared
    )
    wrapper._parts.heads = {leaf.path: variables[leaf] for leaf in heads}
    return wrapper


def _check(optimizer: Any, model: keras.Model) -> None:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(f"Pass a Keras optimizer, such as AdamW(1e-4), and not {optimizer!r}.")
    if type(optimizer).__name__ in ("LossScaleOptimizer", "MultiOptimizer", "PacedHead"):
        raise TypeError(
            f"A {type(optimizer).__name__} wraps another optimizer. Pass that one, and put any "
            "LossScaleOptimizer around the result."
        )
    if any("ScheduleFree" in kind.__name__ for kind in type(optimizer).__mro__):
        raise TypeError(
            "A schedule-free optimizer warms up and averages each variable itself, which the head "
            "would lose. Pass AdamW with a schedule."
        )
    if optimizer.built:
        raise ValueError("The optimizer is built, and its state would be lost. Pass a new one.")
    if not model.weights:
        raise ValueError("The model has no variables yet. Build it first, or call it on a batch.")


def _read(variables: Sequence[keras.Variable], output_sizes: Sequence[int] = ()) -> Model:
    leaves = [Leaf(x.path, jax.ShapeDtypeStruct(x.shape, x.dtype)) for x in variables]
    return read_model(leaves, output_sizes=output_sizes)


def _position(head: keras.Variable, variables: Sequence[keras.Variable]) -> int:
    for position, variable in enumerate(variables):
        if variable is head:
            return position
    raise ValueError(
        f"The head {head.path!r} is not among the trainable variables. If it is frozen, as it is "
        f"with LoRA, {KEEP_PLAIN}."
    )


def _rate_and_decay(optimizer: Any, heads: list[keras.Variable]) -> tuple[float, float]:
    """The multiple of the learning rate, and the weight decay, that `optimizer` gives the heads."""

    def of(head: keras.Variable) -> tuple[float, float]:
        ratio, decay = 1.0, optimizer.weight_decay
        if isinstance(optimizer, keras.optimizers.Muon) and optimizer._should_use_adamw(head):
            ratio, decay = optimizer.adam_lr_ratio, getattr(optimizer, "adam_weight_decay", decay)
        return ratio, (decay or 0.0) if _decays(optimizer, head) else 0.0

    if len(found := set(map(of, heads))) > 1:
        raise ValueError(
            "The optimizer gives the heads different learning rates or weight decays. Treat them "
            "alike, or name one of them with head=."
        )
    return found.pop()


def _decays(optimizer: keras.optimizers.Optimizer, variable: keras.Variable) -> bool:
    """Keras has no public way to ask what `exclude_from_weight_decay` was told."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    listed = id(variable) in getattr(optimizer, "_exclude_from_weight_decay", ())
    return not (listed or (pattern and pattern.search(variable.name)))


def _copy_for_the_body(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    # `get_config` would raise on a schedule that has no config of its own, so ask a view
    # of the optimizer that lacks the schedule.
    view = object.__new__(type(optimizer))
    vars(view).update(vars(optimizer), _learning_rate=None)
    kind, remedy = type(optimizer), "Add all of its options to its get_config."
    try:
        body = kind.from_config(view.get_config() | _SHARED | {"learning_rate": 0.0})
    except TypeError as error:
        raise TypeError(f"A {kind.__name__} cannot be made from its config. {remedy}") from error
    for name, value in vars(optimizer).items():
        if name.startswith("_exclude_from_weight_decay"):
            setattr(body, name, value)
        elif name not in (*_SHARED, "_learning_rate") and _options_in(value) != _options_in(
            vars(body).get(name)
        ):
            raise TypeError(f"A copy of this {kind.__name__} would lose its {name}. {remedy}")
    return body


def _options_in(attribute: Any) -> list[Any]:
    """The numbers, strings and functions in it, as opposed to variables and Keras's own objects."""
    plain = numbers.Number, str, types.FunctionType
    return [
        getattr(x, "__code__", x) for x in keras.tree.flatten(attribute) if isinstance(x, plain)
    ]


@keras.saving.register_keras_serializable("hilbert_head")
class PacedHead(keras.optimizers.Optimizer):
    """What `with_paced_head` returns. Saved models name this class.

    Keras's base class accumulates, clips and averages. This then hands each gradient to the body's
    optimizer or to `paced`, and keeps the state of both among its own variables.
    """

    def __init__(
        self,
        body: keras.optimizers.Optimizer,
        heads: list[str],
        options: dict[str, Any],
        learning_rate_factor: float,
        learning_rate: Any,
        positions: list[int] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(learning_rate, **shared)
        # Keras walks plain attributes when it saves, and would store the body's state twice.
        self._parts = types.SimpleNamespace(
            body=body,
            paths=heads,
            options=options,
            factor=learning_rate_factor,
            positions=positions,
            heads=None,
        )

    def exclude_from_weight_decay(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("Call exclude_from_weight_decay before with_paced_head, on its input.")

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        parts = self._parts
        parts.heads = parts.heads or dict(zip(parts.paths, self._loaded(variables), strict=True))
        parts.positions = [_position(x, variables) for x in parts.heads.values()]
        super().build(variables)
        parts.body.build([x for i, x in enumerate(variables) if i not in parts.positions])
        for variable in parts.body.variables:
            self._track_variable(variable)

        shapes = {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in parts.heads.items()}
        parts.layout = jax.eval_shape(paced(1.0, **parts.options).init, shapes)
        parts.state = [self._state_variable(leaf) for leaf in named_leaves(parts.layout)]

    def _loaded(self, variables: Sequence[keras.Variable]) -> list[keras.Variable]:
        """The heads of a loaded model. Keras renames unnamed layers, but keeps their order."""
        parts = self._parts
        if parts.positions is not None:
            return [variables[i] for i in parts.positions]
        # The files of version 0.3.0 hold only the paths.
        model = _read(variables)
        named = set(parts.paths) <= {x.path for x in variables}
        heads = find_heads(model, parts.paths if named else None, _CALL)
        return [variables[model.leaves.index(head)] for head in heads]

    def _state_variable(self, leaf: Leaf) -> keras.Variable:
        """`paced` starts from zeros. Its V × d state is sharded like the head."""
        head = self._parts.heads.get(leaf.path.removeprefix("debt/"))
        name, layout = f"head_{leaf.path.replace('/', '_')}", getattr(head, "_layout", None)
        return self.add_variable(leaf.shape, dtype=leaf.value.dtype.name, layout=layout, name=name)

    @property
    def head_state(self) -> optax.OptState:
        """`paced`'s state, for `hilbert_head.read_geometry`."""
        if not self.built:
            raise AttributeError("The optimizer has no state until it is built, as `fit` does.")
        return with_leaves(self._parts.layout, (x.value for x in self._parts.state))

    def _backend_update_step(
        self, grads: Sequence[Any], variables: Sequence[keras.Variable], learning_rate: Any
    ) -> None:
        parts, pairs = self._parts, list(zip(grads, variables, strict=True))
        learning_rate = keras.ops.convert_to_tensor(learning_rate, "float32")
        paths = {id(x): path for path, x in parts.heads.items()}
        if of_body := [(grad, x) for grad, x in pairs if id(x) not in paths]:
            parts.body.learning_rate = learning_rate
            # Its public `apply` would impose the variables' constraints, as ours does later.
            parts.body._backend_apply_gradients(*map(list, zip(*of_body, strict=True)))
            parts.body._iterations.assign_add(1)
        if of_heads := {paths[id(x)]: grad for grad, x in pairs if id(x) in paths}:
            tx = paced(parts.factor * learning_rate, **parts.options)
            values = {path: x.value for path, x in parts.heads.items()}
            updates, state = tx.update(of_heads, self.head_state, values)
            for path, update in updates.items():
                self.assign_add(parts.heads[path], update)
            for variable, value in zip(parts.state, jax.tree.leaves(state), strict=True):
                self.assign(variable, value)

    def get_config(self) -> dict[str, Any]:
        parts = self._parts
        return super().get_config() | {
            "body": keras.optimizers.serialize(parts.body),
            "heads": parts.paths,
            "positions": parts.positions,
            "options": parts.options,
            "learning_rate_factor": parts.factor,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "PacedHead":
        body = keras.optimizers.deserialize(config["body"], custom_objects)
        return super().from_config(config | {"body": body}, custom_objects)
