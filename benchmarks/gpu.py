"""Compiles head updates with XLA's GPU compiler, and gives what they would cost. Nothing is run.

It needs no GPU and no driver, but Python 3.12 or later and, best in a venv of their own:

    pip install . jax==0.12.1 jax-cuda13-plugin==0.12.1 jax-cuda13-pjrt==0.12.1 nvidia-cuda-nvcc
    JAX_PLATFORMS=cpu python -m benchmarks.gpu [one] [eight] [rounding] [--gpu A100]

A step is the update and its addition to the parameters, with those and the state donated. The exit
status is 1 if one of our optimizers gathers the head on eight GPUs, or if the compiler has dropped
the stochastic rounding of a bfloat16 head.
"""

import argparse
import importlib.resources
import mmap
import re
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hilbert_head as hh
from benchmarks import roofline
from benchmarks.harness import SHAPES, abstract_state, readme_chain, table
from hilbert_head.check.timing import LEAN_PERIOD, PERIOD, optax_muon
from tests import hlo

ADAMW, ADAFACTOR, MUON = "optax.adamw", "optax.adafactor", "optax.contrib.scale_by_muon"
OPTIMIZERS = {
    ADAMW: optax.adamw(0.01),
    ADAFACTOR: optax.adafactor(0.01),
    MUON: optax_muon(),
    "lean": hh.lean(0.01, weight_decay=1e-4),
    "paced": hh.paced(0.01),
    "paced(carry=False)": hh.paced(0.01, carry=False),
    "AdamW + limit_diameter": optax.chain(optax.adamw(0.01), hh.limit_diameter(0.1)),
    "paced(relative_eps=1)": hh.paced(0.01, relative_eps=1),
    "paced(monitor=True)": hh.paced(0.01, monitor=True),
    "sinkhorn": hh.sinkhorn(0.01),
    "rownorm": hh.rownorm(0.01),
    "hilbert": hh.hilbert(0.01),
    "the README's chain": readme_chain(),
}
# The mesh axes of the hidden axis and of the tokens, on a 4 × 2 mesh.
LAYOUTS = {"hidden axis": (("a", "b"), None), "tokens": (None, ("a", "b")), "both": ("a", "b")}
# XLA has no description of a T4. A V100's stands in, with the T4's compute capability.
_MODELS = {"H100": "H100 80GB HBM3", "A100": "A100-SXM4-80GB", "T4": "V100-SXM2-16GB"}


def devices(gpu: str, count: int) -> list[Any]:
    """Devices that can only be compiled for. XLA's descriptions of GPUs are text in its plugin."""
    plugin = importlib.resources.files("jax_plugins.xla_cuda13") / "xla_cuda_plugin.so"
    with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        descriptions = [text.decode() for text in re.findall(rb"gpu_device_info \{[^\0]*", data)]
    config = next(text for text in descriptions if f'{_MODELS[gpu]}"' in text)
    config = config.replace("major: 7", "major: 7 minor: 5") if gpu == "T4" else config
    layout = f"1x1x{count}"
    return topologies.get_topology_desc("", "cuda", target_config=config, topology=layout).devices


def _period(title: str) -> int:
    return LEAN_PERIOD if title == "lean" else PERIOD


def compile_step(tx: optax.GradientTransformation, params: Any) -> Any:
    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = abstract_state(tx, params)
    shardings = jax.tree.map(lambda x: x.sharding, (params, state))
    lowered = jax.jit(step, donate_argnums=(0, 1), out_shardings=shardings).lower(
        params, state, params
    )
    return lowered.compile({"xla_gpu_autotune_level": 0})  # Autotuning would need the device.


def one(gpu: str, dtype: str, names: list[str]) -> bool:
    where = NamedSharding(Mesh(devices(gpu, 1), "x"), P())

    def rows(name: str, shape: tuple[int, ...]) -> Iterator[list[object]]:
        params = {name: jax.ShapeDtypeStruct(shape, dtype, sharding=where)}
        head, seconds = params[name].size * params[name].dtype.itemsize, {}
        for title in names:
            tx = OPTIMIZERS[title]
            compiled = compile_step(tx, params)
            cost = roofline.cost(compiled.as_text(), roofline.GPUS[gpu], period=_period(title))
            state = sum(
                x.size * x.dtype.itemsize for x in jax.tree.leaves(abstract_state(tx, params))
            )
            seconds[title] = cost["seconds"]
            yield [
                title,
                f"{cost['bytes'] / head:.2f}",
                f"{compiled.memory_analysis().temp_size_in_bytes / head:.2f}",
                f"{state / head:.3f}",
                *(cost["waits"], cost["depth"], 1e3 * cost["seconds"]),
                *(cost["seconds"] / seconds[k] if k in seconds else "" for k in (ADAMW, MUON)),
            ]

    columns = ["Passes over the head", "Temporaries, heads", "State, heads", "Waits for the host"]
    columns += ["Longest sum on tensor cores", "Roofline, ms", "Of AdamW's", "Of Muon's"]
    for shape in SHAPES:
        for name, stored in (("weight", shape), ("kernel", shape[::-1])):
            table([f"{gpu}, {stored[0]} × {stored[1]}", *columns], rows(name, stored))
    return True


def eight(gpu: str, dtype: str, names: list[str]) -> bool:
    (height, width), gpus, gathered = SHAPES[1], np.reshape(devices(gpu, 8), (4, 2)), []

    def rows(kind: AxisType) -> Iterator[list[object]]:
        mesh, head = (
            Mesh(gpus, ("a", "b"), axis_types=(kind, kind)),
            np.dtype(dtype).itemsize * height * width,
        )
        for layout, spec in LAYOUTS.items():
            where = NamedSharding(mesh, P(*spec))
            params = {"kernel": jax.ShapeDtypeStruct((width, height), dtype, sharding=where)}
            for title in names:
                tx = OPTIMIZERS[title]
                if title in (ADAFACTOR, MUON) and kind == AxisType.Explicit:  # They raise there.
                    continue
                compiled = compile_step(tx, params)
                text = compiled.as_text()
                cost = roofline.cost(text, roofline.GPUS[gpu], devices=8, period=_period(title))
                largest = hlo.largest_array(text) / (height * width)
                gathered.append(largest > 0.5 and not title.startswith("optax."))
                temporaries = compiled.memory_analysis().temp_size_in_bytes / head
                figures = largest, temporaries, 8 * cost["bytes"] / head, cost["received"] / head
                yield [title, layout, *(f"{x:.2f}" for x in figures), cost["waits"]]

    columns = ["Split on", "Largest array, heads", "Temporaries, heads", "Passes over its shard"]
    columns += ["Received, heads"]
    for kind in (AxisType.Auto, AxisType.Explicit):
        title = f"8 × {gpu}, {width} × {height}, {kind.name} axes"
        table([title, *columns, "Waits for the host"], rows(kind))
    return not any(gathered)


def rounding(gpu: str, *_: Any) -> bool:
    """Follows the new parameters back through the kernel that writes them, to the rounding."""
    where = NamedSharding(Mesh(devices(gpu, 1), "x"), P())
    params = {"weight": jax.ShapeDtypeStruct(SHAPES[0], "bfloat16", sharding=where)}
    tx = hh.lean(1e-5, weight_decay=0.1)  # So the head is the only array to round.
    kernels, entry = hlo.parse(compile_step(tx, params).as_text())
    body = kernels[entry]
    writer = body[list(body.values())[-1].operands[0]]
    kernel = kernels[re.search(r"calls=%([\w.-]+)", writer.rest)[1]]
    operations = {x.op for x in kernel.values() if hlo.arrays(x.shape)[0][0] == list(SHAPES[0])}
    survives = {"floor", "xor", "compare"} <= operations
    print(f"\nThe kernel that writes a bfloat16 head has {', '.join(sorted(operations))}.")
    print(f"The rounding {'survives' if survives else 'IS GONE'}.")
    return survives


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", choices=["one", "eight", "rounding"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--only", nargs="+", choices=list(OPTIMIZERS), default=list(OPTIMIZERS))
    parser.add_argument("--gpu", choices=list(roofline.GPUS), default="H100")
    flags = parser.parse_args()
    print(f"JAX {jax.__version__}, compiled and not run. Figures are for each GPU.")
    chosen = (
        part for part in (one, eight, rounding) if part.__name__ in flags.parts or not flags.parts
    )
    sys.exit(not all([part(flags.gpu, flags.dtype, flags.only) for part in chosen]))
