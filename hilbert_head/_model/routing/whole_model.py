"""Optax's wrappers that only make sense around the whole model, known by their states' types."""

import jax
import optax
from optax import contrib

_TX = "with_paced_head(body, ...)"
# What each one does, and the call that puts it around the head as well.
_WRAPPERS: dict[type, tuple[str, str]] = {
    optax.MultiStepsState: ("accumulates gradients", f"optax.MultiSteps({_TX}, steps)"),
    optax.ApplyEvery: ("accumulates its input", f"optax.MultiSteps({_TX}, steps)"),
    optax.ApplyIfFiniteState: ("skips bad steps", f"optax.apply_if_finite({_TX}, max_errors)"),
    optax.ZeroNansState: ("replaces NaNs", f"optax.chain(optax.zero_nans(), {_TX})"),
    optax.ConditionallyMaskState: ("skips steps", f"optax.conditionally_mask({_TX}, condition)"),
    optax.ConditionallyTransformState: (
        "switches a stage on and off",
        f"optax.chain(optax.conditionally_transform(stage, condition), {_TX})",
    ),
    contrib.ReduceLROnPlateauState: (
        "scales its updates on a plateau",
        f"optax.chain({_TX}, optax.contrib.reduce_on_plateau(...))",
    ),
    contrib.ScheduleFreeState: (
        "averages the weights",
        f"optax.contrib.schedule_free({_TX}, learning_rate), where body has no momentum",
    ),
    contrib.MechanicState: ("learns a step size", f"optax.contrib.mechanize({_TX})"),
    contrib.SAMState: ("takes adversarial steps", f"optax.contrib.sam({_TX}, adversary)"),
    contrib.DifferentiallyPrivateAggregateState: (
        "makes the gradients private",
        f"optax.chain(optax.contrib.differentially_private_aggregate(...), {_TX})",
    ),
}


def refuse_wrappers(body_state: optax.OptState) -> None:
    """Raises if the body has a stage that would leave the head out."""
    for node in jax.tree.leaves(body_state, is_leaf=lambda node: type(node) in _WRAPPERS):
        if type(node) in _WRAPPERS:
            action, call = _WRAPPERS[type(node)]
            raise ValueError(
                f"body {action}, since its state holds a {type(node).__name__}. But body never "
                f"sees the head, which would go without that. Move it outside: {call}. If it is "
                "meant for the body alone, use optax.partition({'head': hilbert_head.paced(...), "
                "'body': body}, hilbert_head.head_labels)."
            )
