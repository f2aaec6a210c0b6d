"""`paced` on the head of a Keras 3 model, on the JAX backend. It needs the `keras` extra."""

import types
from collections.abc import Sequence
from typing import Any

import jax
import keras
import optax

from hilbert_head import _options
from hilbert_head._paced import paced
from hilbert_head._tree.choice import choose
from hilbert_head._tree.doubts import KEEP_PLAIN
from hilbert_head._tree.paths import Leaf, named_leaves, with_leaves
from hilbert_head._tree.survey import survey
from hilbert_head._whole_model import LOGGER, describe, options_for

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


def with_paced_head(
    optimizer: keras.optimizers.Optimizer,
    model: keras.Model,
    *,
    head: str | Sequence[str] | None = None,
    learning_rate_factor: float = 1.0,
    **options: Any,
) -> keras.optimizers.Optimizer:
    """An optimizer for `model.compile`: `paced` on the head, and `optimizer` on everything else.

    The head takes `optimizer`'s learning rate or schedule, and its weight decay. Clipping, gradient
    accumulation, EMA and loss scaling cover the whole model, as they did. The head is found and
    logged as `hilbert_head.with_paced_head` does it, and a tied one is not centred. The result's
    `head_state` is what `hilbert_head.read_geometry` reads.

    Args:
        optimizer: The optimizer that the model would have had, not yet built. It is copied.
        model: The built model.
        head: The path of the head's variable, or several. By default it is searched for.
        learning_rate_factor: The head's learning rate, as a multiple of the body's.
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
    _options.number("learning_rate_factor", learning_rate_factor)
    # Frozen variables are surveyed too, so that a frozen head cannot make the model look tied.
    tree = survey([Leaf(x.path, jax.ShapeDtypeStruct(x.shape, x.dtype)) for x in model.weights])
    heads = choose(tree, head, "with_paced_head(..., head={!r})", tied=True)
    paths = [leaf.path for leaf in heads]
    decayed = all(_decays(optimizer, x) for x in _find(paths, model.trainable_weights))
    decay = (optimizer.weight_decay or 0.0) if decayed else 0.0
    options = options_for(heads, tree, {"weight_decay": decay} | options)
    paced(1.0, **options)  # A bad option should raise now, and not in `fit`.

    learning_rate = optimizer._learning_rate  # The property would give a schedule's present value.
    if isinstance(learning_rate, keras.Variable):
        learning_rate = float(learning_rate.numpy())
    of_head = learning_rate_factor * learning_rate if isinstance(learning_rate, float) else None
    LOGGER.info(describe(heads, tree, of_head, options))
    shared = {name: getattr(optimizer, name) for name in _SHARED}
    body = _copy_for_the_body(optimizer)
    return PacedHead(body, paths, options, learning_rate_factor, learning_rate, **shared)


def _check(optimizer: Any, model: keras.Model) -> None:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(f"Pass a Keras optimizer, such as AdamW(1e-4), and not {optimizer!r}.")
    if type(optimizer).__name__ in ("LossScaleOptimizer", "MultiOptimizer", "PacedHead"):
        raise TypeError(
            f"A {type(optimizer).__name__} wraps another optimizer. Pass that one, and put any "
            "LossScaleOptimizer around the result."
        )
    if optimizer.built:
        raise ValueError("The optimizer is built, and its state would be lost. Pass a new one.")
    if not model.weights:
        raise ValueError("The model has no variables yet. Build it first, or call it on a batch.")


def _find(paths: list[str], variables: Sequence[keras.Variable]) -> list[keras.Variable]:
    found = [[x for x in variables if x.path == path] for path in paths]
    for path, matches in zip(paths, found, strict=True):
        if not matches:
            raise ValueError(
                f"The head {path!r} is not among the trainable variables. If it is frozen, as it "
                f"is with LoRA, {KEEP_PLAIN}."
            )
        if len(matches) > 1:
            raise ValueError(f"Several variables are called {path!r}. Name their layers apart.")
    return [matches[0] for matches in found]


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
    body = type(optimizer).from_config(view.get_config() | _SHARED | {"learning_rate": 0.0})
    for name, value in vars(optimizer).items():
        if name.startswith("_exclude_from_weight_decay"):
            setattr(body, name, value)
    return body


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
        **shared: Any,
    ) -> None:
        super().__init__(learning_rate, **shared)
        # Keras walks plain attributes when it saves, and would store the body's state twice.
        self._parts = types.SimpleNamespace(
            body=body, paths=heads, options=options, factor=learning_rate_factor
        )

    def exclude_from_weight_decay(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("Call exclude_from_weight_decay before with_paced_head, on its input.")

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        parts = self._parts
        parts.heads = dict(zip(parts.paths, _find(parts.paths, variables), strict=True))
        super().build(variables)
        parts.body.build([x for x in variables if x.path not in parts.heads])
        for variable in parts.body.variables:
            self._track_variable(variable)

        shapes = {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in parts.heads.items()}
        parts.layout = jax.eval_shape(paced(1.0, **parts.options).init, shapes)
        parts.state = [self._state_variable(leaf) for leaf in named_leaves(parts.layout)]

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
        if of_body := [(grad, x) for grad, x in pairs if x.path not in parts.heads]:
            parts.body.learning_rate = learning_rate
            parts.body.apply_gradients(of_body)
        if of_heads := {x.path: grad for grad, x in pairs if x.path in parts.heads}:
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
            "options": parts.options,
            "learning_rate_factor": parts.factor,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "PacedHead":
        body = keras.optimizers.deserialize(config["body"], custom_objects)
        return super().from_config(config | {"body": body}, custom_objects)
