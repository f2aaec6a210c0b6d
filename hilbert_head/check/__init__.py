"""Checks and times hilbert_head on this machine's devices, and prints tables to paste in a report.

    python -m hilbert_head.check [VOCABULARY HIDDEN] [--dtype bfloat16]

The exit status is 1 if a check fails, and 2 if the head does not fit in memory.
"""

import argparse
import itertools
import math
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from hilbert_head.check import numerics, timing

__all__ = ["main"]

_DEFAULT_SHAPE = 32000, 512
# The most that is held at once: `hilbert`'s state and temporaries, the gradient, the update, the
# parameters and a reference; and the inverse root's d × d matrices, in float64 on the host too.
_HEADS, _SQUARES = 9, 24
_TOO_LARGE = 10**12


def _sharding(height: int, width: int) -> NamedSharding:
    """A (d, V) head over all of this host's devices, split on an axis that divides evenly."""
    devices = jax.local_devices()
    count = len(devices)
    spec = P("x") if width % count == 0 else P(None, "x") if height % count == 0 else P()
    return NamedSharding(Mesh(np.array(devices), "x", axis_types=(AxisType.Auto,)), spec)


def _bytes_available(sharding: NamedSharding) -> float:
    """For each device. Simulated CPU devices share the host's memory."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / sharding.num_devices


def _print_row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _print_header(*names: str) -> None:
    print()
    _print_row(*names)
    _print_row(*["---"] * len(names))


def _check(height: int, width: int, sharding: NamedSharding, dtype: str) -> int:
    """Prints each finding, and returns the number of failures."""
    on_a_head = numerics.on_a_head(height, width, sharding, jax.default_backend(), dtype)
    failures = 0
    _print_header("Check", "Measure", "Found", "Limit", "Result")
    for x in itertools.chain(on_a_head, numerics.on_hard_inputs()):
        value = f"{x.value:.6f}" if x.limit == 1 else f"{x.value:.2g}"
        _print_row(x.subject, x.measure, value, f"{x.limit:.2g}", "ok" if x.passed else "FAILED")
        failures += not x.passed
    return failures


def _time(height: int, width: int, sharding: NamedSharding, dtype: str) -> None:
    rows = numerics.gradients(min(height, 2048), width, 1)[0]
    grad, seconds = numerics.repeated(rows, height, sharding).astype(dtype), []
    _print_header("Optimizer", "ms a step", "Of AdamW's", "State, heads", "Temporaries, heads")
    for name, tx in timing.optimizers().items():
        cost = timing.cost(tx, grad)
        seconds.append(cost.seconds)
        figures = cost.seconds / seconds[0], cost.state, cost.temporaries
        _print_row(name, f"{1e3 * cost.seconds:.4g}", *(f"{x:.2f}" for x in figures))


def _size(text: str) -> int:
    """Python would refuse to read or print a very long number, so any such size becomes one."""
    digits = text.lstrip("+0")
    return _TOO_LARGE if digits.isdecimal() and len(digits) >= len(str(_TOO_LARGE)) else int(text)


def main(args: Sequence[str] | None = None) -> int:
    """Runs the command with these arguments, or the process's, and returns its exit status."""
    parser = argparse.ArgumentParser(
        "python -m hilbert_head.check",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    help_text = "the head's shape (default: {} {})".format(*_DEFAULT_SHAPE)
    parser.add_argument("shape", nargs="*", type=_size, metavar="SIZE", help=help_text)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    flags = parser.parse_args(args)
    shape = flags.shape or _DEFAULT_SHAPE
    if len(shape) != 2 or min(shape) < 2:
        parser.error("give the vocabulary and the hidden size, each at least 2, as in: 50257 768")
    if _TOO_LARGE in shape:
        print("A size of 10¹² or more fits no device. Give one like: 50257 768", file=sys.stderr)
        return 2
    height, width = shape
    sharding, device = _sharding(height, width), jax.local_devices()[0]

    def does_not_fit(reason: str) -> int:
        print(
            f"A {height} × {width} head does not fit: {reason}. Give a smaller vocabulary or "
            "hidden size, free the device, or use a host with more devices.",
            file=sys.stderr,
        )
        return 2

    shard = math.prod(sharding.shard_shape((width, height)))
    needed, available = 4 * (_HEADS * shard + _SQUARES * width**2), _bytes_available(sharding)
    if needed > available:
        return does_not_fit(
            f"the check needs about {needed / 2**30:,.1f} GiB on each device, which has "
            f"{available / 2**30:,.1f} GiB"
        )
    print(
        f"A {height} × {width} head in {flags.dtype} on {sharding.num_devices} × "
        f"{device.device_kind}, with JAX {jax.__version__} and Optax {optax.__version__}."
    )
    try:
        failures = _check(height, width, sharding, flags.dtype)
        _time(height, width, sharding, flags.dtype)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return does_not_fit("the memory ran out")
    print(f"\n{failures} of the checks FAILED." if failures else "\nAll checks passed.")
    return int(failures > 0)
