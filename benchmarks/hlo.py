"""Counts matmul FLOPs and traffic, with every loop trip. XLA's own analysis counts a loop once."""

import math
import re
from collections import Counter
from typing import Any

_BYTES = {"pred": 1, "s8": 1, "u8": 1, "bf16": 2, "f16": 2, "s16": 2, "u16": 2}
_PASSES = {"high": 3, "highest": 6}
_LINE = re.compile(r"\s*(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")


def jaxpr_flops(jaxpr: Any) -> int:
    """Matmul FLOPs of a traced function whose loops are scans. Of a branch, the dearest."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            summed = (
                equation.invars[0].aval.shape[i] for i in equation.params["dimension_numbers"][0][0]
            )
            total += 2 * equation.outvars[0].aval.size * math.prod(summed)
        inner = [equation.params[key] for key in ("jaxpr", "call_jaxpr") if key in equation.params]
        costs = (
            jaxpr_flops(getattr(j, "jaxpr", j))
            for j in [*inner, *equation.params.get("branches", ())]
        )
        total += max(costs, default=0) * equation.params.get("length", 1)
    return total


def _arrays(text: str) -> list[tuple[list[int], int]]:
    """The dimensions and bytes of each array in a printed shape."""
    found = [
        (kind, [int(n) for n in dims.split(",") if n])
        for kind, dims in re.findall(r"(\w+)\[([\d,]*)\]", text)
    ]
    return [(dims, math.prod(dims) * _BYTES.get(kind, 4)) for kind, dims in found]


def _taps(outputs: int, inputs: int, window: dict[str, list[str]], k: int) -> int:
    """The (output, kernel) positions of one spatial dimension that meet a real input."""
    size, stride, lhs, rhs = (
        int(window[key][k]) if key in window else 1
        for key in ("size", "stride", "lhs_dilate", "rhs_dilate")
    )
    low = int(window["pad"][k].split("_")[0]) if "pad" in window else 0
    places = (o * stride - low + w * rhs for o in range(outputs) for w in range(size))
    return sum(0 <= p < inputs * lhs and p % lhs == 0 for p in places)


def _convolution_flops(out: list[int], lhs: list[int], rhs: list[int], rest: str) -> int:
    """The TPU compiler writes every matmul as a convolution, and batch axes as dilated windows."""
    left, right, result = re.search(r"dim_labels=(\w+)_(\w+)->(\w+)", rest).groups()
    spec = re.search(r"window=\{(.*?)\}", rest)
    window = {k: v.split("x") for k, v in re.findall(r"(\w+)=(\S+)", spec[1] if spec else "")}
    taps = (
        _taps(out[result.index(c)], lhs[left.index(c)], window, int(c))
        for c in result
        if c.isdigit()
    )
    return (
        2
        * out[result.index("b")]
        * out[result.index("f")]
        * rhs[right.index("i")]
        * math.prod(taps)
    )


def _group_size(rest: str, devices: int) -> int:
    if found := re.search(r"replica_groups=\[\d+,(\d+)\]", rest):
        return int(found[1])
    if found := re.search(r"replica_groups=\{\{([\d,]+)\}", rest):
        return found[1].count(",") + 1
    if found := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", rest):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", found[1]))
        return math.prod(
            int(part or sizes[name])
            for name, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", found[2])
        )
    return devices


def _received(op: str, shape: str, rest: str, devices: int) -> float:
    """Bytes that reach one chip, with ring algorithms."""
    n, sizes = _group_size(rest, devices), [size for _, size in _arrays(shape)]
    if op.endswith("-start"):
        op, sizes = (
            op.removesuffix("-start"),
            sizes if op == "all-reduce-start" else [max(sizes, default=0)],
        )
    others = (n - 1) / n
    factors = {
        "all-gather": others,
        "all-to-all": others,
        "all-reduce": 2 * others,
        "reduce-scatter": n - 1,
        "collective-permute": 1,
    }
    return factors.get(op, 0) * sum(sizes)


def compiled_cost(text: str, devices: int) -> Counter[str]:
    """One chip's `flops`, `passes` (FLOPs times bfloat16 passes) and `bytes` received."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))
    seen: set[str] = set()

    def trips(rest: str) -> int:
        if known := re.search(r"known_trip_count\D+(\d+)", rest):
            return int(known[1])
        # Every loop here counts from 0 to the one constant in its condition.
        condition = bodies[re.search(r"condition=%([\w.-]+)", rest)[1]]
        (limit,) = re.findall(r"s32\[\]\S* constant\((\d+)\)", condition)
        return int(limit)

    def cost(name: str) -> Counter[str]:
        lines = [m.groups() for m in map(_LINE.match, bodies[name].splitlines()) if m]
        shapes, total = {line[0]: line[1] for line in lines}, Counter[str]()
        for _, shape, op, rest in lines:
            if op == "convolution":
                lhs, rhs = (_arrays(shapes[x])[0][0] for x in re.findall(r"%([\w.-]+)", rest)[:2])
                flops = _convolution_flops(_arrays(shape)[0][0], lhs, rhs, rest)
                precision = re.search(r"operand_precision=\{(\w+)", rest)
                total.update(
                    flops=flops, passes=flops * _PASSES.get(precision[1] if precision else "", 1)
                )
            elif received := _received(op, shape, rest, devices):
                # An all-reduce fused with a slice runs as a reduce-scatter, and a collective that
                # overlaps compute is printed once in each fusion that it spans.
                chain = re.search(r'chain_id="?(\d+)', rest)
                if not chain or chain[1] not in seen:
                    total.update(bytes=received / (2 if "all-reduce-scatter" in name else 1))
                seen.update(chain.groups() if chain else ())
            branches = re.search(r"branch_computations=\{(.*?)\}", rest)
            called = (
                re.findall(r"%([\w.-]+)", branches[1])
                if branches
                else re.findall(r"(?:calls|body)=%([\w.-]+)", rest)
            )
            for inner in map(cost, called):
                if any(inner.values()):
                    total.update(
                        {k: v * (trips(rest) if op == "while" else 1) for k, v in inner.items()}
                    )
        return total

    return cost(re.search(r"^ENTRY %([\w.-]+)", text, re.M)[1])
