"""The share of the best first-order decrease at its own diameter that each optimizer keeps.

The best, max ⟨G, S⟩ subject to every ‖s_i - s_j‖ ≤ 1, is a second-order cone program.
"""

import cvxpy
import jax
import numpy as np
import optax
from scipy.spatial.distance import pdist

import hilbert_head as hh
from benchmarks import gradients
from benchmarks.harness import table

OPTIMIZERS = {
    "SGD": optax.sgd(1.0),
    "AdamW": optax.adam(1.0),
    "Muon": optax.chain(optax.contrib.scale_by_muon(), optax.scale(-1)),
    "rownorm": hh.rownorm(1.0, vocab_axis=0),
    "hilbert, max_shift=0": hh.hilbert(1.0, max_shift=0, vocab_axis=0),
    "hilbert": hh.hilbert(1.0, vocab_axis=0),
}


def best_decrease(grad: np.ndarray) -> float:
    step = cvxpy.Variable(grad.shape)
    i, j = np.triu_indices(len(grad), 1)
    limits = [cvxpy.norm(step[i] - step[j], axis=1) <= 1, step[0] == 0]
    problem = cvxpy.Problem(cvxpy.Maximize(cvxpy.sum(cvxpy.multiply(grad, step))), limits)
    problem.solve(cvxpy.CLARABEL)
    assert problem.status.startswith(cvxpy.OPTIMAL)
    return problem.value


def main() -> None:
    shares: dict[str, list[str]] = {name: [] for name in OPTIMIZERS}
    for source in (gradients.momentum(), gradients.gpt2()):
        found: dict[str, list[float]] = {name: [] for name in OPTIMIZERS}
        for seed in range(4):
            grad = gradients.heavy_and_light(source, 24, seed)[:, 16 * seed : 16 * seed + 16]
            # A softmax gradient's rows sum to zero. Otherwise the problem is unbounded.
            grad = (grad - grad.mean(axis=0)) / np.abs(grad).max()
            best = best_decrease(grad.astype(np.float64))
            for name, tx in OPTIMIZERS.items():
                step = np.asarray(jax.jit(tx.update)(grad, tx.init(grad))[0], np.float64)
                found[name].append(-np.sum(grad * step) / pdist(step).max() / best)
        assert min(found["rownorm"]) >= 2**-0.5
        for name, values in found.items():
            shares[name].append(f"{min(values):.3f}–{max(values):.3f}")
    table(
        ["First step of", "Momentum, 48 × 16", "GPT-2, 48 × 16"],
        ([k, *v] for k, v in shares.items()),
    )


if __name__ == "__main__":
    main()
