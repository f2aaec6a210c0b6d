"""SOAP (Vyas et al., arXiv 2409.11321) on a head's hidden side alone: Adam in an eigenbasis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

_GRAM_DECAY, _EVERY = 0.95, 10


class _State(NamedTuple):
    count: Array
    first: Array  # d × V, as the gradient is.
    second: Array  # d × V, in the basis.
    gram: Array
    basis: Array


def scale_by_soap(b1: float, b2: float, eps: float, *, tied: bool) -> optax.GradientTransformation:
    """For a tree with one head: d × V, or V × d if it is `tied`."""

    def only(tree: optax.Updates) -> Array:
        (x,) = jax.tree.leaves(tree)
        return x.T if tied else x

    def init(params: optax.Params) -> _State:
        zeros = jnp.zeros_like(only(params))
        square = jnp.zeros((len(zeros), len(zeros)))
        return _State(jnp.zeros((), jnp.int32), zeros, zeros, square, square)

    @jax.default_matmul_precision("highest")
    def update(grads: optax.Updates, state: _State, _: object = None) -> tuple[object, _State]:
        g, count = only(grads), state.count + 1
        gram = _GRAM_DECAY * state.gram + (1 - _GRAM_DECAY) * g @ g.T

        def start() -> tuple[Array, Array]:
            return jnp.linalg.eigh(gram)[1][:, ::-1], state.second

        def power_step() -> tuple[Array, Array]:
            pushed = gram @ state.basis
            order = jnp.argsort(-jnp.sum(pushed * state.basis, axis=0))
            return jnp.linalg.qr(pushed[:, order])[0], state.second[order]

        which = jnp.where(count == 1, 0, jnp.where(count % _EVERY == 0, 1, 2))
        basis, second = lax.switch(which, [start, power_step, lambda: (state.basis, state.second)])
        first = b1 * state.first + (1 - b1) * g
        second = b2 * second + (1 - b2) * (basis.T @ g) ** 2
        turned = basis.T @ first / (1 - b1**count) / (jnp.sqrt(second / (1 - b2**count)) + eps)
        step = basis @ turned
        new = _State(count, first, second, gram, basis)
        return jax.tree.map(lambda _: step.T if tied else step, grads), new

    return optax.GradientTransformation(init, update)
