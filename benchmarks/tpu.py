"""Compiles for a 256-chip v5e pod with the real TPU compiler. Nothing is run.

It needs `jax[tpu]`, best in a venv of its own, and no TPU. Away from Google Cloud, set
TPU_SKIP_MDS_QUERY=1 TPU_WORKER_HOSTNAMES=localhost TPU_ACCELERATOR_TYPE=v5litepod-256
JAX_PLATFORMS=cpu, so that libtpu does not look for a metadata server.
"""

import sys
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from msgspec.structs import replace

import hilbert_head as hh
from benchmarks.harness import abstract_state, table
from hilbert_head.check.timing import PERIOD, optax_muon
from hilbert_head.cli.train import config, mesh, step
from tests import hlo

COLUMNS = [
    "Temporaries, MiB",
    "Arguments, MiB",
    "Matmul GFLOP",
    "× bfloat16 passes",
    "Received, MiB",
    "Loop trips",
]


def _figures(lowered: Any) -> list[object]:
    compiled = lowered.compile()
    memory, cost = compiled.memory_analysis(), hlo.compiled_cost(compiled.as_text(), 256, PERIOD)
    sizes = memory.temp_size_in_bytes, memory.argument_size_in_bytes
    return [
        *(round(n / 2**20) for n in sizes),
        round(cost["flops"] / 1e9),
        round(cost["passes"] / 1e9),
        round(cost["bytes"] / 2**20),
        cost["trips"],
    ]


def _head_alone(devices: list[Any]) -> Iterator[list[object]]:
    for name, tx, kind in (
        ("optax.contrib.scale_by_muon", optax_muon(), AxisType.Auto),
        ("lean, Auto axes", hh.lean(0.01), AxisType.Auto),
        ("paced, Auto axes", hh.paced(0.01), AxisType.Auto),
        ("paced, Explicit axes", hh.paced(0.01), AxisType.Explicit),
        ("hilbert, Auto axes", hh.hilbert(0.01), AxisType.Auto),
        ("hilbert, Explicit axes", hh.hilbert(0.01), AxisType.Explicit),
    ):
        pod = jax.make_mesh((64, 4), ("fsdp", "tensor"), (kind, kind), devices=devices)
        where = NamedSharding(pod, P("fsdp", "tensor"))
        grad = {"kernel": jax.ShapeDtypeStruct((4096, 262144), "float32", sharding=where)}
        inputs = grad, abstract_state(tx, grad)
        shardings = jax.tree.map(lambda x: x.sharding, inputs)
        yield [name, *_figures(jax.jit(tx.update, out_shardings=shardings).lower(*inputs))]


def _training_step(devices: list[Any]) -> Iterator[list[object]]:
    for head in ("muon", "paced", "hilbert"):
        paper = replace(config.load("paper-640m"), head=head, mesh=config.Mesh(16, 16))
        program = step.Program(paper, paper.vocab_size, mesh.build(paper, devices))
        whole = jax.jit(program.step, donate_argnums=0)
        yield [
            f"{head} head",
            *_figures(whole.lower(program.abstract_state, program.abstract_batch)),
        ]


def _fit() -> Iterator[list[object]]:
    """The trainer's two programs, as it runs them: the gradient waits for the update."""
    devices = topologies.get_topology_desc("v5e:2x4", "tpu").devices
    for size in ("190m", "380m", "640m"):
        paper = replace(config.load(f"paper-{size}"), head="paced", mesh=config.Mesh(1, 8))
        program = step.Program(paper, paper.vocab_size, mesh.build(paper, devices))
        state = program.abstract_state
        gradient = program.gradient.lower(state.params, program.abstract_batch).compile()
        first, second = (
            gradient.memory_analysis(),
            program.update.lower(state, state.params).compile().memory_analysis(),
        )
        peak = second.argument_size_in_bytes + max(
            first.temp_size_in_bytes, second.temp_size_in_bytes
        )
        yield [f"paper-{size}", peak / 2**30]


if __name__ == "__main__":
    parts = sys.argv[1:] or ["head", "step", "fit"]
    chips = topologies.get_topology_desc("v5e:16x16", "tpu").devices
    print(f"JAX {jax.__version__}, compiled and not run. Figures are for each chip.")
    if "head" in parts:
        table(["Head update, 262144 × 4096, 64 × 4", *COLUMNS], _head_alone(chips))
    if "step" in parts:
        table(["640M training step, 16 data × 16 FSDP", *COLUMNS], _training_step(chips))
    if "fit" in parts:
        table(["On v5e-8, with mesh.fsdp = 8", "Peak GiB, of 16"], _fit())
