"""What the benchmarks share: timing, the peer, and printing results."""

import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import hilbert_head as hh

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
# GPT-2's head and a large one, and two that had no part in tuning: Qwen2.5-0.5B's and Llama 2 7B's.
SHAPES = (50257, 768), (262144, 4096), (151936, 896), (32000, 4096)


def readme_chain(learning_rate: optax.ScalarOrSchedule = 0.1) -> optax.GradientTransformation:
    return optax.chain(
        optax.ema(0.9),
        hh.scale_by_newton_schulz(),
        hh.center_rows(),
        hh.separate_rows(),
        hh.normalize_diameter(),
        optax.scale_by_learning_rate(learning_rate),
    )


def interleaved(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Median seconds of each compiled call. Taking turns spreads any drift over all of them."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            jax.block_until_ready(call())
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found) for name, found in times.items()}


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Prints Markdown, a row as soon as it is ready."""
    names = list(header)
    print(f"\n| {' | '.join(names)} |\n|{'---|' * len(names)}", flush=True)
    for row in rows:
        cells = (f"{x:.3g}" if isinstance(x, float | jax.Array) else str(x) for x in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def abstract_state(tx: optax.GradientTransformation, params: Any) -> Any:
    """The shapes of the state of one sharded head, with the shardings that `tx.init` gives them."""
    (head,) = jax.tree.leaves(params)
    mesh, spec = head.sharding.mesh, [*head.sharding.spec, None, None]

    def place(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        own = P()
        if x.shape == (min(head.shape),) * 2:  # A d × d matrix is split by rows.
            own = P(tuple(a for a in mesh.axis_names if mesh.shape[a] > 1) or None)
        elif max(head.shape) in x.shape:
            own = P(*(a if n in head.shape else None for a, n in zip(spec, x.shape, strict=False)))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, own))

    return jax.tree.map(place, jax.eval_shape(tx.init, params))


def machine() -> str:
    return f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"
