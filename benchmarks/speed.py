"""Ours against Optax on GPT-2's head gradient, on whatever device is present.

Name the parts to run, or none for all: gpt2, untuned, wide, tall.
"""

import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hilbert_head as hh
from benchmarks import gradients
from benchmarks.harness import interleaved, machine, readme_chain, table
from hilbert_head.check.timing import PERIOD, optax_muon
from tests import hlo

MUON, ADAMW, FULL_RANK = "optax.contrib.scale_by_muon", "optax.adamw", "paced, on a full-rank input"
NEWTON_SCHULZ, CHAIN = "momentum + scale_by_newton_schulz", "the README's chain"
# JAX hands donated buffers to outputs in order. With the update first, as Optax returns it, each
# large array of state moves to its neighbour's buffer, which a whole training step need not do.
STATE_FIRST = ", state returned first"
OPTIMIZERS = {
    MUON: optax_muon(),
    ADAMW: optax.adamw(0.01),
    "paced": hh.paced(0.01),
    "paced(carry=False)": hh.paced(0.01, carry=False),
    "paced(relative_eps=1)": hh.paced(0.01, relative_eps=1),
    FULL_RANK: hh.paced(0.01),
    "adamw + limit_diameter": optax.chain(optax.adamw(0.01), hh.limit_diameter(0.1)),
    f"adamw{STATE_FIRST}": optax.adamw(0.01),
    f"adamw + limit_diameter{STATE_FIRST}": optax.chain(optax.adamw(0.01), hh.limit_diameter(0.1)),
    "rownorm": hh.rownorm(0.01),
    "sinkhorn": hh.sinkhorn(0.01),
    "hilbert": hh.hilbert(0.01),
    CHAIN: readme_chain(),
    NEWTON_SCHULZ: optax.chain(optax.trace(0.95), hh.scale_by_newton_schulz()),
}
# One step of these is long enough to time. The others are timed over a refresh period, as paced is.
SLOW = (MUON, "hilbert", CHAIN, NEWTON_SCHULZ)
MIB = 2**20


class Stepper:
    """One compiled update, with its state donated as in training. A call takes `steps` steps."""

    def __init__(
        self,
        tx: optax.GradientTransformation,
        grad: Any,
        params: Any,
        order: int = 1,
        steps: int = PERIOD,
    ) -> None:
        self.grad, self.params, self.state = grad, params, tx.init(grad)
        start = time.perf_counter()
        update = jax.jit(lambda *args: tx.update(*args)[::order], donate_argnums=1)
        self.update, self.order = update.lower(grad, self.state, params).compile(), order
        self.compile_seconds = time.perf_counter() - start
        self.temporaries = self.update.memory_analysis().temp_size_in_bytes
        self.state_bytes = sum(x.nbytes for x in jax.tree.leaves(self.state))
        self.steps = steps
        self()  # Past paced's first steps, which all refresh.

    def __call__(self) -> None:
        for _ in range(self.steps):
            results = jax.block_until_ready(self.update(self.grad, self.state, self.params))
            self.state = results[:: self.order][1]


def _seconds(steppers: dict[Any, Stepper], rounds: int) -> dict[Any, float]:
    return {key: t / steppers[key].steps for key, t in interleaved(steppers, rounds).items()}


def _full_rank(x: np.ndarray) -> np.ndarray:
    """Noise whose spectrum falls as 1 / k. GPT-2's gradient is close to low rank."""
    noise = np.random.default_rng(0).standard_normal(x.shape, np.float32)
    return noise / np.sqrt(np.arange(1, x.shape[1] + 1, dtype=np.float32))


def _compare(x: np.ndarray, names: list[str], rounds: int) -> None:
    for leaf, axis in (("weight", 0), ("kernel", 1)):
        grad, noise = ({leaf: jnp.asarray(np.moveaxis(y, 0, axis))} for y in (x, _full_rank(x)))
        steppers = {
            k: Stepper(
                OPTIMIZERS[k],
                noise if k == FULL_RANK else grad,
                noise,
                order=-1 if STATE_FIRST in k else 1,
                steps=1 if k in SLOW else PERIOD,
            )
            for k in names
        }
        seconds = _seconds(steppers, rounds)
        header = ["Seconds", "Times faster than Muon", "Times AdamW's time", "Temporaries, heads"]
        table(
            [" × ".join(map(str, grad[leaf].shape)), *header, "State, of AdamW's", "Compile, s"],
            (
                [
                    *(k, seconds[k], seconds[MUON] / seconds[k], seconds[k] / seconds[ADAMW]),
                    f"{s.temporaries / x.nbytes:.2f}",
                    *(s.state_bytes / steppers[ADAMW].state_bytes, s.compile_seconds),
                ]
                for k, s in steppers.items()
            ),
        )


def gpt2() -> None:
    x = gradients.gpt2()
    _compare(x, list(OPTIMIZERS), rounds=5)
    print()
    grad = {"weight": jax.ShapeDtypeStruct(x.shape, x.dtype)}
    for name in ("paced", "hilbert"):
        tx = OPTIMIZERS[name]
        inputs = grad, jax.eval_shape(tx.init, grad)
        cost = hlo.traced_cost(tx.update, *inputs, platform="tpu", period=PERIOD)
        # The 380M model has this head. Six FLOPs a token for each parameter outside the embedding.
        share = cost["flops"] / (6 * (379_184_640 - x.size) * 256 * 2048)
        print(f"{name}'s products are {share:.4%} of the 380M model's step.")


def untuned() -> None:
    """A small and a large head whose shapes had no part in tuning, cut from GPT-2's gradient."""
    x = gradients.gpt2()
    names = [MUON, ADAMW, "paced", "rownorm", "sinkhorn", "hilbert", CHAIN]
    for head in (x[:8000, :256], np.concatenate([x[:32000], x[16000:48000, :256]], axis=1)):
        _compare(head, names, rounds=3)


def wide() -> None:
    """32768 × 2048: three ranges of GPT-2's rows, side by side."""
    x = gradients.gpt2()
    x = np.concatenate([x[k : k + 32768] for k in (0, 8000, 16000)], axis=1)[:, :2048]
    _compare(x, [MUON, ADAMW, "paced"], rounds=1)


def tall() -> None:
    x = gradients.gpt2()[:, :128]
    grads = {
        v: {"weight": jnp.asarray(np.resize(x, (v, 128)))} for v in (62_500 << k for k in range(4))
    }
    steppers = {v: Stepper(OPTIMIZERS["paced"], grad, grad) for v, grad in grads.items()}
    seconds = _seconds(steppers, rounds=3)
    table(
        ["paced at d = 128, V", "Seconds", "Temporaries, MiB", "State, MiB"],
        ([v, seconds[v], s.temporaries // MIB, s.state_bytes // MIB] for v, s in steppers.items()),
    )


if __name__ == "__main__":
    print(machine())
    for part in (gpt2, untuned, wide, tall):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
