"""What a program that was compiled for a GPU would cost, from its kernels and the data sheet.

A kernel takes as long as the slowest of three things: moving its bytes, doing its matmuls, and
being launched. That assumes peak rates, no cache, and memory that is read in order.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

from tests import hlo

LAUNCH_SECONDS = 2e-6
_NO_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")
_ELEMENTWISE = ("bitcast", "convert", "multiply", "add", "subtract", "select")
_COLLECTIVE = re.compile("all-|reduce-scatter|collective-")
Body = dict[str, hlo.Instruction]


class Gpu(NamedTuple):
    """Bytes a second, and dense FLOPs a second by the operands' type, from NVIDIA's data sheets."""

    bandwidth: float
    f32: float
    tf32: float
    bf16: float
    f16: float


GPUS = {
    "H100": Gpu(3.35e12, 67e12, 495e12, 989e12, 989e12),
    "A100": Gpu(2.04e12, 19.5e12, 156e12, 312e12, 312e12),
    "T4": Gpu(0.32e12, 8.1e12, 8.1e12, 8.1e12, 65e12),  # Its tensor cores take only float16.
}


def _bytes(shape: str) -> int:
    # A cuBLAS call also returns its workspace, as s8.
    return sum(size for _, size in hlo.arrays(shape.partition(", s8[")[0]))


def _bytes_read(fusion: Body, name: str) -> int:
    """Of one value inside a fusion. A slice reads only its result, and an overwrite nothing.

    A kernel computes only the entries that it needs, so that also holds for a slice of the result
    of elementwise arithmetic.
    """
    whole, root, total = _bytes(fusion[name].shape), list(fusion)[-1], 0
    for key, user in fusion.items():
        if name not in user.operands:
            continue
        first = user.operands[0] == name
        if first and user.op in ("slice", "dynamic-slice", "gather"):
            total += _bytes(user.shape)
        elif user.op in _ELEMENTWISE and key != root:
            total += whole * _bytes_read(fusion, key) // _bytes(user.shape)
        elif not (first and user.op == "dynamic-update-slice"):
            total += whole
    return min(whole, total)


def _bytes_written(kernel: hlo.Instruction, fusion: Body) -> int:
    """A fusion that updates a slice of its whole result does so in place."""
    for x in fusion.values():
        if x.op == "dynamic-update-slice" and _bytes(x.shape) == _bytes(kernel.shape):
            return _bytes(fusion[x.operands[1]].shape)
    return _bytes(kernel.shape)


def _matmul(x: hlo.Instruction, body: Body, gpu: Gpu) -> tuple[float, int]:
    """Its seconds, and how many terms tensor cores add into each entry. Other ops give zeros."""
    if x.op != "dot" and "__cublas" not in x.rest:
        return 0, 0
    left = body[x.operands[0]].shape
    axes = re.search(r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]', x.rest)[1]
    depth = math.prod(hlo.arrays(left)[0][0][int(k)] for k in re.findall(r"\d+", axes))
    kind = left.partition("[")[0]
    kind = "tf32" if kind == "f32" and "highest" not in x.rest.lower() else kind
    flops = 2 * math.prod(hlo.arrays(x.shape)[0][0]) * depth
    return flops / getattr(gpu, kind), 0 if kind == "f32" else depth


def _branches(x: hlo.Instruction, period: int) -> list[tuple[str, float]]:
    """The computations that a control-flow instruction runs, and how often."""
    if x.op == "while":
        trips = re.search(r"known_trip_count\D+(\d+)", x.rest)
        return [(re.search(r"body=%([\w.-]+)", x.rest)[1], int(trips[1]) if trips else 1)]
    called = re.findall(r"%([\w.-]+)", x.rest.partition(")")[2])
    if x.op != "conditional":
        return [(called[0], 1)]
    rarely, usually = called if "true_computation" in x.rest else called[::-1]
    return [(usually, 1 - 1 / period), (rarely, 1 / period)]


def cost(text: str, gpu: Gpu, *, devices: int = 1, period: int = 1) -> Counter[str]:
    """One device's totals for a step, in which a conditional is true once in `period` steps.

    They are `seconds`; `bytes` read and written; bytes `received` from other devices, whose time is
    not counted; `depth`, the longest sum on tensor cores; and `waits`, the times that the host must
    wait for the device. It waits on each trip of a loop of unknown length, here counted once, and
    on a conditional that XLA cannot capture in a CUDA graph, as it has a loop or collective inside.
    """
    computations, entry = hlo.parse(text)
    depths = [0]

    def of_kernel(x: hlo.Instruction, body: Body) -> dict[str, float]:
        if x.op == "fusion":
            body = computations[re.search(r"calls=%([\w.-]+)", x.rest)[1]]
            inputs = (name for name, y in body.items() if y.op == "parameter")
            moved = _bytes_written(x, body) + sum(_bytes_read(body, name) for name in inputs)
            matmuls = [_matmul(y, body, gpu) for y in body.values()]
        else:
            moved = _bytes(x.shape) + sum(_bytes(body[name].shape) for name in x.operands)
            matmuls = [_matmul(x, body, gpu)]
        depths.extend(depth for _, depth in matmuls)
        seconds = max(moved / gpu.bandwidth, sum(t for t, _ in matmuls), LAUNCH_SECONDS)
        return {"bytes": moved, "seconds": seconds}

    def of_computation(name: str) -> Counter[str]:
        total = Counter[str]()
        for x in computations[name].values():
            if x.op in ("while", "conditional", "call", "async-start"):
                inside = Counter[str]()
                for branch, times in _branches(x, period):
                    inside.update({k: v * times for k, v in of_computation(branch).items()})
                unknown = x.op == "while" and "known_trip_count" not in x.rest
                uncaptured = x.op == "conditional" and inside["outside graphs"] > 0
                total.update(inside, waits=unknown or uncaptured)
                total["outside graphs"] += x.op == "while"
            elif _COLLECTIVE.match(x.op):
                total["received"] += hlo.received_bytes(x.op, x.shape, x.rest, devices)
                total["outside graphs"] += 1
            elif x.op not in (*_NO_KERNEL, "async-done"):
                total.update(of_kernel(x, computations[name]))
        return total

    total = of_computation(entry)
    total["depth"] = max(depths)
    return total
