"""Compiles each optimizer for a simulated 64 × 4 mesh of CPU devices. Nothing is run.

The exit status is 1 if any device would hold more than a twentieth of the head in one array.
"""

import argparse
import sys
from collections.abc import Iterator

import jax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hilbert_head as hh
from benchmarks.harness import abstract_state, machine, table
from tests import hlo

OPTIMIZERS = {
    "lean": hh.lean(0.01),
    "paced": hh.paced(0.01),
    "paced-no-carry": hh.paced(0.01, carry=False),
    "limit_diameter": hh.limit_diameter(0.1),
    "rownorm": hh.rownorm(0.01),
    "sinkhorn": hh.sinkhorn(0.01),
    "hilbert": hh.hilbert(0.01),
}
BOTH = "fsdp", "tensor"
LAYOUTS = {"both": P(*BOTH), "hidden axis": P(BOTH, None), "tokens": P(None, BOTH)}


def shares(name: str, tokens: int, width: int) -> Iterator[float]:
    """The largest array on a device, as a share of the head, for each kind of axis and layout."""
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((64, 4), BOTH, (kind, kind))
        for spec in LAYOUTS.values():
            where, tx = NamedSharding(mesh, spec), OPTIMIZERS[name]
            grad = {"kernel": jax.ShapeDtypeStruct((width, tokens), "float32", sharding=where)}
            compiled = jax.jit(tx.update).lower(grad, abstract_state(tx, grad)).compile()
            yield hlo.largest_array(compiled.as_text()) / (tokens * width)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="OPTIMIZER", help=", ".join(OPTIMIZERS))
    parser.add_argument("--tokens", type=int, default=262144)
    parser.add_argument("--width", type=int, default=4096)
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 256)
    print(machine())
    found = {x: list(shares(x, flags.tokens, flags.width)) for x in flags.names or OPTIMIZERS}
    columns = [f"{kind}, {layout}" for kind in ("Auto", "Explicit") for layout in LAYOUTS]
    table(["Largest array, heads", *columns], ([name, *row] for name, row in found.items()))
    sys.exit(max(map(max, found.values())) > 0.05)
