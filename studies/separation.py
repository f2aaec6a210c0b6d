"""Closest / farthest row distance after `separate_rows`, beside a random shift, and its price."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure

import hilbert_head as hh
from benchmarks import gradients
from benchmarks.harness import FIGURES, table


def _random_shift(max_shift: float, *, seed: int, vocab_axis: int) -> optax.GradientTransformation:
    """The baseline: each row moves as far as it may, in a random direction."""

    def shift(x: Array, _: object) -> Array:
        noise = jax.random.normal(jax.random.key(seed), x.shape)
        noise /= jnp.linalg.norm(noise, axis=1 - vocab_axis, keepdims=True)
        return x + max_shift * jnp.linalg.norm(x, axis=1 - vocab_axis).max() * noise

    return optax.stateless_with_tree_map(shift)


METHODS = {
    "Random shift": _random_shift,
    "Default": hh.separate_rows,
    "exact=True": functools.partial(hh.separate_rows, exact=True),
}
SHIFTS = (0.0, 0.1, 0.2, 0.3, 0.45, 0.6)


def _unit_rows(grad: np.ndarray) -> Array:
    tx = optax.chain(hh.scale_by_newton_schulz(vocab_axis=0), hh.normalize_rows(vocab_axis=0))
    return tx.update(jnp.asarray(grad), tx.init(grad))[0]


@functools.partial(jax.jit, static_argnums=0)
def _measure(
    method: str, grad: Array, x: Array, max_shift: float, seed: int
) -> tuple[Array, Array]:
    """The ratio, and the first-order decrease for each unit of diameter."""
    tx = METHODS[method](max_shift, seed=seed, vocab_axis=0)
    y = tx.update(x, tx.init(x))[0]
    diameter = hh.diameter(y, vocab_axis=0)
    return hh.closest_pair(y, vocab_axis=0).distance / diameter, jnp.sum(
        (grad - grad.mean(0)) * y
    ) / diameter


def main() -> None:
    full = gradients.gpt2()
    inputs = {
        "Momentum, 4096 × 64": gradients.momentum(),
        "GPT-2, 4096 × 768": gradients.heavy_and_light(full, 2048),
    }
    fig, rows = Figure(figsize=(9, 3.8), layout="constrained"), []
    for ax, (name, grad) in zip(fig.subplots(1, 2), inputs.items(), strict=True):
        x, row = _unit_rows(grad), []
        before = _measure("Default", grad, x, 0.0, 0)
        for method in METHODS:
            shifts = (0.1, 0.3) if method == "exact=True" else SHIFTS[1:]
            points = np.array([before, *(_measure(method, grad, x, s, 0) for s in shifts)])
            points[:, 1] /= points[0, 1]
            ax.plot(points[:, 1], points[:, 0], "o-", label=method)
            for shift, (ratio, kept) in zip(shifts, points[1:], strict=True):
                ax.annotate(shift, (kept, ratio), (4, 3), textcoords="offset points", size=8)
            ratio, kept = points[1 + shifts.index(0.3)]
            more = (
                []
                if method == "exact=True"
                else [_measure(method, grad, x, 0.3, s)[0] for s in range(1, 5)]
            )
            spread = (
                f"{min([ratio, *more]):.3f}–{max([ratio, *more]):.3f}" if more else f"{ratio:.3f}"
            )
            row.append(f"{spread} ({kept:.2f})")
        rows.append([name, f"{before[0]:.3f}", *row])
        ax.set(
            title=name,
            xlabel="First-order decrease at equal diameter (no shift = 1)",
            ylabel="Closest / farthest",
        )
        ax.grid(alpha=0.3)
        ax.locator_params(axis="x", nbins=5)
    fig.axes[0].legend(title="Labels: max_shift")
    fig.savefig(FIGURES / "separation.png", dpi=90)

    x = _unit_rows(full)
    before = _measure("Default", full, x, 0.0, 0)
    found = (_measure(method, full, x, 0.3, 0) for method in ("Random shift", "Default"))
    rows.append(
        [
            "GPT-2, 50257 × 768",
            f"{before[0]:.4f}",
            *(f"{r:.3f} ({k / before[1]:.2f})" for r, k in found),
            "not run",
        ]
    )
    table(["Input", "No shift", *METHODS], rows)


if __name__ == "__main__":
    main()
