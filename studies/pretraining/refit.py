"""The best head for a frozen body, on the tokens that the run saw: what was left to win."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from jax import Array, lax

from hilbert_head.cli.train.step import Program, head_kernel
from studies.pretraining.texts import Feed

# Without a pull toward the trained head, unseen tokens' logits would fall for ever.
_PULLS = (1000.0, 300.0, 100.0, 30.0, 10.0, 3.0)
_SEQUENCES = 4  # In one chunk of logits.
Examples = tuple[Array, Array]


def _loss(kernel: Array, hidden: Array, targets: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ kernel, targets).sum()


@jax.jit
def _mean_loss(kernel: Array, examples: Examples) -> Array:
    return lax.map(lambda chunk: _loss(kernel, *chunk), examples).mean() / examples[1].shape[1]


@jax.jit
def _losses_and_gradient(kernel: Array, examples: Examples) -> tuple[Array, Array]:
    def add(total: Array, chunk: Examples) -> tuple[Array, Array]:
        loss, gradient = jax.value_and_grad(_loss)(kernel, *chunk)
        return total + gradient, loss

    return lax.scan(add, jnp.zeros_like(kernel), examples)[::-1]


def best_head(program: Program, params: Any, feed: Feed, tuning: np.ndarray) -> dict[str, float]:
    """Minimises the summed loss plus `pull` / 2 times the mean squared change of each logit.

    The pull is weakened while that lowers the loss on the `tuning` sequences.
    """

    def examples(sequences: np.ndarray) -> Examples:
        chunks = sequences.reshape(-1, _SEQUENCES, sequences.shape[-1])
        hidden = lax.map(lambda tokens: program.hidden(params, tokens), chunks)
        return hidden.reshape(len(chunks), -1, hidden.shape[-1]), chunks[..., 1:].reshape(
            len(chunks), -1
        )

    seen = examples(np.concatenate([feed.batch(step) for step in range(feed.config.steps)]))
    start, tune = np.asarray(head_kernel(params)), examples(tuning)
    hidden = np.asarray(seen[0], np.float64).reshape(-1, len(start))
    values, vectors = np.linalg.eigh(hidden.T @ hidden / len(hidden))
    white = vectors / np.sqrt(values)
    counts = np.bincount(seen[1].ravel(), minlength=start.shape[1])

    def fit(pull: float, change: np.ndarray) -> tuple[np.ndarray, float]:
        scale = (counts + pull) ** -0.5  # With `white`, this makes the curvature nearly even.

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            change = flat.reshape(start.shape) * scale
            losses, gradient = _losses_and_gradient(np.float32(start + white @ change), seen)
            value = np.sum(np.asarray(losses), dtype=np.float64) + pull / 2 * np.sum(change**2)
            return value, ((white.T @ np.asarray(gradient) + pull * change) * scale).ravel()

        found = scipy.optimize.minimize(
            objective, (change / scale).ravel(), jac=True, method="L-BFGS-B", options={"ftol": 1e-6}
        )
        return found.x.reshape(start.shape) * scale, pull

    change, pull, least = np.zeros(start.shape), np.inf, _mean_loss(start, tune)
    for weaker in _PULLS:
        trial = fit(weaker, change)
        if (loss := _mean_loss(np.float32(start + white @ trial[0]), tune)) >= least:
            break
        (change, pull), least = trial, loss
    refitted = _mean_loss(np.float32(start + white @ change), examples(feed.held_out))
    return {"refit_loss": float(refitted), "pull": pull}
