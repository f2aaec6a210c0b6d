"""Reads the user's Keras optimizer: what it gave the head, and a copy of it for the body."""

import numbers
import types
from typing import Any

import keras
from keras import optimizers

from hilbert_head.keras._heads import Variables

# What applies to all variables together. The wrapper does it, and the body's optimizer must not.
SHARED = {
    "clipnorm": None,
    "global_clipnorm": None,
    "clipvalue": None,
    "use_ema": False,
    "ema_momentum": 0.99,
    "ema_overwrite_frequency": None,
    "loss_scale_factor": None,
    "gradient_accumulation_steps": None,
}
# The wrapper runs its own version of these methods, and never the body's.
_BYPASSED = "apply", "stateless_apply", "scale_loss", "finalize_variable_values"
# These methods decide the size of a step. The last three are Muon's.
_STEPPING = (
    *("update_step", "_backend_update_step", "_backend_apply_gradients"),
    *("_adamw_update_step", "_muon_update_step", "lr_adjust"),
)
# Each moves an entry by up to about the learning rate, whatever its size and its gradient's.
_LIKE_ADAM = optimizers.Adam, optimizers.Adamax, optimizers.Nadam, optimizers.Lion
_ADAMS_RMS = 0.2  # The `rms_rate` at which Keras's Muon matches the size of Adam's updates.


def check(optimizer: Any) -> None:
    """Raises unless the wrapper can do all that `optimizer` did."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, optimizers.Optimizer):
        raise TypeError(f"Pass a Keras optimizer, such as AdamW(1e-4), and not {optimizer!r}.")
    kinds = {kind.__name__ for kind in type(optimizer).__mro__}
    if kinds & {"LossScaleOptimizer", "MultiOptimizer", "PacedHead"}:
        raise TypeError(
            f"{optimizer.name!r} wraps another optimizer. Pass that one, and put any "
            "LossScaleOptimizer around the result."
        )
    if any("ScheduleFree" in kind for kind in kinds):
        raise TypeError(
            "A schedule-free optimizer warms up and averages each variable itself, which the head "
            "would lose. Pass AdamW with a schedule."
        )
    if method := _overridden(optimizer, _BYPASSED):
        raise TypeError(
            f"{name} has its own {method} method, which the wrapper would never call. Move that "
            "code to update_step, or to the model's train_step if it must cover the head too."
        )
    if optimizer.built:
        raise ValueError("The optimizer is built, and its state would be lost. Pass a new one.")


def _overridden(optimizer: optimizers.Optimizer, methods: tuple[str, ...]) -> str | None:
    """The first of these methods that a class from outside Keras defines."""
    kinds = [x for x in type(optimizer).__mro__ if not x.__module__.startswith("keras.")]
    return next((name for name in methods if any(name in vars(x) for x in kinds)), None)


def require_adams_units(optimizer: Any, heads: Variables, rate: float | None, rule: str) -> None:
    """Raises unless the heads' learning rate means what Adam's does. A schedule's is None."""
    name = type(optimizer).__name__
    if method := _overridden(optimizer, _STEPPING):
        cause = f"{name} has its own {method}, so its learning rate may not be in Adam's units"
    elif isinstance(optimizer, optimizers.Muon):
        matched = getattr(optimizer, "rms_rate", None) == _ADAMS_RMS  # Keras 3.11 has no such rate.
        if matched or all(map(optimizer._should_use_adamw, heads)):
            return
        cause = (
            "The head is not in Muon's exclude_layers, and Muon's own learning rate is not in "
            f"Adam's units without rms_rate={_ADAMS_RMS}"
        )
    elif isinstance(optimizer, optimizers.RMSprop):
        if not optimizer.momentum:
            return
        cause = f"{name}'s momentum adds up its steps, so its learning rate is not in Adam's units"
    elif isinstance(optimizer, _LIKE_ADAM):
        return
    else:
        cause = f"{name}'s learning rate is not in Adam's units"
    divisor = f"{rate:.6g}" if rate else "peak_learning_rate"
    raise ValueError(
        f"{cause}, and the head needs one that is. Call with_{rule}_head(optimizer, model, "
        f"learning_rate_factor=1e-3 / {divisor}), with the rate that you would give AdamW in place "
        "of 1e-3."
    )


def require_stock_decay(optimizer: optimizers.Optimizer) -> None:
    if method := _overridden(optimizer, ("_use_weight_decay", "_apply_weight_decay")):
        raise ValueError(
            f"{type(optimizer).__name__} has its own {method}, so the head's decay is not known. "
            "Give it as weight_decay=, after the model."
        )


def rate_and_decay(optimizer: Any, heads: Variables) -> tuple[float, float]:
    """The multiple of the learning rate, and the weight decay, that `optimizer` gives the heads."""

    def of(head: keras.Variable) -> tuple[float, float]:
        ratio, decay = 1.0, optimizer.weight_decay
        if isinstance(optimizer, optimizers.Muon) and optimizer._should_use_adamw(head):
            ratio, decay = optimizer.adam_lr_ratio, getattr(optimizer, "adam_weight_decay", decay)
        return ratio, (decay or 0.0) if _decays(optimizer, head) else 0.0

    if len(found := set(map(of, heads))) > 1:
        raise ValueError(
            "The optimizer gives the heads different learning rates or weight decays. Treat them "
            "alike, or name one of them with head=."
        )
    return found.pop()


def _decays(optimizer: optimizers.Optimizer, variable: keras.Variable) -> bool:
    """Keras has no public way to ask what `exclude_from_weight_decay` was told."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    listed = id(variable) in getattr(optimizer, "_exclude_from_weight_decay", ())
    return not (listed or (pattern and pattern.search(variable.name)))


def copy_for_the_body(optimizer: optimizers.Optimizer) -> optimizers.Optimizer:
    # `get_config` would raise on a schedule that has no config of its own, so ask a view
    # of the optimizer that lacks the schedule.
    view = object.__new__(type(optimizer))
    vars(view).update(vars(optimizer), _learning_rate=None)
    kind, remedy = type(optimizer), "Add all of its options to its get_config."
    try:
        body = kind.from_config(view.get_config() | SHARED | {"learning_rate": 0.0})
    except TypeError as error:
        raise TypeError(f"A {kind.__name__} cannot be made from its config. {remedy}") from error
    for name, value in vars(optimizer).items():
        if name.startswith("_exclude_from_weight_decay"):
            setattr(body, name, value)
        elif name not in (*SHARED, "_learning_rate") and _options_in(value) != _options_in(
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
