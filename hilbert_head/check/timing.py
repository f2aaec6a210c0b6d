"""Time and memory of each optimizer's step, beside those of AdamW, Adafactor and Muon."""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import hilbert_head as hh

PERIOD = 8  # Steps from one of `paced`'s refreshes to the next.
LEAN_PERIOD = 32  # The same for `lean`.
STEPS = 2 * LEAN_PERIOD  # Every optimizer takes this many between two waits for the device.


class Cost(NamedTuple):
    """Sizes are in units of the head."""

    seconds: float
    state: float
    temporaries: float


def optax_muon(**options: Any) -> optax.GradientTransformation:
    """`scale_by_muon`, which raises on any tree unless it is given dimension numbers."""
    numbers = optax.contrib.MuonDimensionNumbers()
    return optax.contrib.scale_by_muon(
        weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: numbers, tree), **options
    )


def optimizers() -> dict[str, optax.GradientTransformation]:
    return {
        "optax.adamw": optax.adamw(0.01),
        "optax.adafactor": optax.adafactor(0.01),
        "optax.contrib.scale_by_muon": optax_muon(),
        "lean": hh.lean(0.01, weight_decay=1e-4),
        "paced": hh.paced(0.01),
        "paced(carry=False)": hh.paced(0.01, carry=False),
        "paced(relative_eps=1)": hh.paced(0.01, relative_eps=1),
        "sinkhorn": hh.sinkhorn(0.01),
        "rownorm": hh.rownorm(0.01),
        "hilbert": hh.hilbert(0.01),
    }


def cost(tx: optax.GradientTransformation, grad: Array) -> Cost:
    """Of the update and its addition to the parameters, timed over runs of `STEPS` steps."""

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    grads, params = {"kernel": grad}, {"kernel": jnp.zeros_like(grad)}
    jitted, carried = jax.jit(step, donate_argnums=(0, 1)), (params, tx.init(params))

    # Simulated CPU devices share a few threads, and can deadlock in a long queue of collectives.
    simulated = jax.default_backend() == "cpu" and len(grad.devices()) > 1

    def run(steps: int = STEPS) -> float:
        nonlocal carried
        start = time.perf_counter()
        for _ in range(steps):
            carried = jitted(*carried, grads)
            if simulated:
                jax.block_until_ready(carried)
        jax.block_until_ready(carried)
        return time.perf_counter() - start

    run(PERIOD)  # This compiles, and gets ours past their first steps, which all refresh.
    # On a mesh, the state that a step returns may be laid out afresh, and compiled for once more.
    memory = jitted.lower(*carried, grads).compile().memory_analysis()
    times = [run()]
    while sum(times) < 1:
        times.append(run())
    state = sum(x.nbytes for x in jax.tree.leaves(carried[1]))
    temporaries = memory.temp_size_in_bytes * len(grad.devices()) if memory else float("nan")
    return Cost(min(times) / STEPS, state / grad.nbytes, temporaries / grad.nbytes)
