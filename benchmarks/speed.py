"""Ours against Optax on GPT-2's head gradient, on whatever device is present."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hilbert_head as hh
from benchmarks import gradients, hlo
from benchmarks.harness import interleaved, machine, optax_muon, table

OPTIMIZERS = {
    "optax.contrib.scale_by_muon": optax_muon(),
    "momentum + scale_by_newton_schulz": optax.chain(
        optax.trace(0.95), hh.scale_by_newton_schulz()
    ),
    "hilbert": hh.hilbert(0.01),
    "optax.adamw": optax.adamw(0.01),
    "rownorm": hh.rownorm(0.01),
}
PEERS = dict(
    zip(OPTIMIZERS, [*["optax.contrib.scale_by_muon"] * 3, *["optax.adamw"] * 2], strict=True)
)
MIB = 2**20


class Stepper:
    """One compiled update, with its state donated as in training."""

    def __init__(self, tx: optax.GradientTransformation, grad: Any) -> None:
        self.grad, self.params, self.state = grad, jax.tree.map(jnp.flip, grad), tx.init(grad)
        start = time.perf_counter()
        self.update = jax.jit(tx.update, donate_argnums=1).lower(grad, self.state, grad).compile()
        self.compile_seconds = time.perf_counter() - start
        self.flops = hlo.jaxpr_flops(jax.make_jaxpr(tx.update)(grad, self.state, grad).jaxpr)

    def __call__(self) -> Any:
        step, self.state = self.update(self.grad, self.state, self.params)
        return step


def _float64(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64) / np.linalg.norm(x.astype(np.float64))
    values, vectors = np.linalg.eigh(x.T @ x)
    gain = np.ones_like(values)
    for _ in range(5):
        squared = values * gain**2
        gain *= 3.4445 - 4.7750 * squared + 2.0315 * squared**2
    return x @ (vectors * gain @ vectors.T)


def _state_bytes(tx: optax.GradientTransformation, grad: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(tx.init, grad)))


def main() -> None:
    print(machine())
    x = gradients.gpt2()
    exact, square = _float64(x), jnp.ones((4096, 4096))
    matmul = jax.jit(lambda a: jnp.matmul(a, a, precision="highest")).lower(square).compile()
    for name, stored in (("weight", x), ("kernel", np.ascontiguousarray(x.T))):
        grad = {name: jnp.asarray(stored)}
        steppers = {key: Stepper(tx, grad) for key, tx in OPTIMIZERS.items()}
        firsts = {key: np.asarray(stepper()[name]) for key, stepper in steppers.items()}
        found = firsts["momentum + scale_by_newton_schulz"]
        error = np.linalg.norm((found if name == "weight" else found.T) - exact) / np.linalg.norm(
            exact
        )
        del firsts
        seconds = interleaved(steppers | {"peak": lambda: matmul(square)}, rounds=5)
        peak = 2 * 4096**3 / seconds["peak"]
        table(
            [
                f"{stored.shape[0]} × {stored.shape[1]}",
                "Seconds",
                "Times faster",
                "Temporaries, MiB",
                "Compile, s",
                "Share of matmul peak",
            ],
            (
                [
                    key,
                    seconds[key],
                    seconds[PEERS[key]] / seconds[key],
                    s.update.memory_analysis().temp_size_in_bytes // MIB,
                    s.compile_seconds,
                    f"{s.flops / seconds[key] / peak:.0%}",
                ]
                for key, s in steppers.items()
            ),
        )
        print(f"Newton–Schulz is {error:.2%} from float64. Matmul peak: {peak / 1e9:.0f} GFLOP/s.")
    for dtype in ("float32", "bfloat16"):
        share = _state_bytes(hh.hilbert(0.01, mu_dtype=dtype), grad) / _state_bytes(
            optax.adamw(0.01), grad
        )
        print(f"hilbert's state with {dtype} momentum is {share:.4f} of AdamW's.")
    # The 380M model has this head. Six FLOPs a token for each parameter outside the embedding.
    step_flops = 6 * (379_184_640 - x.size) * 256 * 2048
    print(f"hilbert is {steppers['hilbert'].flops / step_flops:.4%} of the 380M model's step.")


if __name__ == "__main__":
    main()
