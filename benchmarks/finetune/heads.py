"""The head optimizers. Their numeric options are traced, so that each is compiled once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import hilbert_head as hh

Optimizer = optax.GradientTransformation
_PROBES = 64


def _other_floor(divisor: Callable[[Array], Array]) -> Optimizer:
    """Divides each row by `divisor` of all rows' running RMS, in place of `scale_by_row_rms`."""

    def update(grad: Array, state: Any, params: Any = None) -> tuple[Array, Any]:
        mean_square, state = average.update(jnp.sum(grad**2, 1, keepdims=True), state)
        return grad / divisor(jnp.sqrt(mean_square)), state

    average = optax.ema(0.999)
    return Optimizer(lambda head: average.init(head[:, :1]), update)


def _changed(change: str, lr: Array, tied: bool, width: int, relative_eps: Array) -> Optimizer:
    """The stages of `paced(carry=False)`, with one of them replaced or left out."""
    floors = {
        "hard_floor": lambda r: jnp.maximum(r, relative_eps * jnp.sqrt(jnp.mean(r**2))),
        "mean_floor": lambda r: jnp.hypot(r, relative_eps * jnp.mean(r)),
    }
    return optax.chain(
        _other_floor(floors[change])
        if change in floors
        else hh.scale_by_row_rms(0.999, None, relative_eps=relative_eps, vocab_axis=0),
        optax.identity() if change == "unwhitened" else hh.scale_by_running_gram(vocab_axis=0),
        hh.limit_diameter(16, carry=False, vocab_axis=0),
        optax.identity() if tied or change == "uncentred" else hh.center_rows(vocab_axis=0),
        optax.scale_by_learning_rate(lr * width**0.5),
    )


def build(head: str, lr: Array, tied: bool, width: int, options: dict[str, Any]) -> Optimizer:
    match head:
        case "frozen":
            return optax.set_to_zero()
        case "adamw":
            return optax.adamw(lr, **options)
        case "paced" | "stateless":
            return hh.paced(lr, carry=head == "paced", center=not tied, vocab_axis=0, **options)
        case "sinkhorn":
            return hh.sinkhorn(lr, vocab_axis=0, **options)
        case "hard_floor" | "mean_floor" | "unwhitened" | "uncentred":
            return _changed(head, lr, tied, width, **options)
    raise ValueError(f"There is no head {head!r}.")


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="state")
def update(
    head: str, tied: bool, options: dict[str, float], lr: float, grad: Any, state: Any, params: Any
) -> tuple[Array, Any]:
    return build(head, lr, tied, grad.shape[1], options).update(grad, state, params)


@jax.jit
def reach(update: Array, hidden: Array) -> Array:
    """The update's diameter, and the most that it changes a log-odds at some of the hidden states.

    The exact diameter can take longer than a whole run. This measures from each of the longest rows
    to every other, so it is exact if the widest pair includes one of them, and otherwise too small.
    """
    update = update - update.mean(0)
    squares = jnp.sum(update**2, 1)
    longest, chosen = jax.lax.top_k(squares, _PROBES)
    probes = jnp.concatenate([update[chosen], hidden[:: len(hidden) // _PROBES][:_PROBES]])
    products, shifts = jnp.split(jnp.matmul(probes, update.T, precision="highest"), 2)
    diameter = jnp.sqrt(jnp.max(longest[:, None] + squares - 2 * products))
    return jnp.stack([diameter, jnp.ptp(shifts, axis=1).max()])
