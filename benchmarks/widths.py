"""Compiles every transformation at many widths, with XLA's default flags. Nothing is run.

A compiler can take seconds at one width and never finish at the next. Give widths, or none for the
multiples of 64 up to 8192 and some odd ones.
"""

import sys
import time
from collections.abc import Iterator

import jax
import optax

import hilbert_head as hh
from benchmarks.harness import machine, table

WIDTHS = [*range(64, 8193, 64), 1, 97, 511, 1000, 1023, 1025, 1600, 2047, 2880, 5001]
# Between them, these contain every step whose code depends on the width.
CHAINS = {
    "lean": lambda: hh.lean(0.01),
    "paced": lambda: hh.paced(0.01),
    "hilbert": lambda: hh.hilbert(0.01),
    "the others": lambda: optax.chain(
        hh.rownorm(0.01),
        hh.center_rows(),
        hh.normalize_rows(),
        hh.normalize_diameter(),
        hh.limit_diameter(0.1),
        hh.monitor_geometry(),
    ),
}


def _row(index: int, width: int) -> Iterator[object]:
    leaf, shape = ("kernel", (width, 65_537)) if index % 2 else ("weight", (65_537, width))
    grad = {leaf: jax.ShapeDtypeStruct(shape, "float32")}
    yield " × ".join(map(str, shape))
    for build in CHAINS.values():
        tx, start = build(), time.perf_counter()
        jax.jit(tx.update).lower(grad, jax.eval_shape(tx.init, grad)).compile()
        yield time.perf_counter() - start
    jax.clear_caches()


if __name__ == "__main__":
    print(machine())
    widths = [int(arg) for arg in sys.argv[1:]] or WIDTHS
    table(["Seconds to compile", *CHAINS], (list(_row(*pair)) for pair in enumerate(widths)))
