"""Counts matmul FLOPs and traffic, with every loop trip. XLA's own analysis counts a loop once."""

import math
import re
from collections import Counter
from typing import Any, NamedTuple

import jax

_BYTES = {"pred": 1, "s8": 1, "u8": 1, "bf16": 2, "f16": 2, "s16": 2, "u16": 2}
_PASSES = {"high": 3, "highest": 6}
_LINE = re.compile(r"\s*(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")


class Instruction(NamedTuple):
    shape: str
    op: str
    rest: str  # The operands and the attributes.

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.rest.partition(")")[0])


def parse(text: str) -> tuple[dict[str, dict[str, Instruction]], str]:
    """The instructions of each computation in compiled HLO, and the name of the entry."""
    bodies = re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S)
    computations = {
        name: {m[1]: Instruction(*m.groups()[1:]) for m in map(_LINE.match, body.splitlines()) if m}
        for name, body in bodies
    }
    return computations, re.search(r"^ENTRY %([\w.-]+)", text, re.M)[1]


def largest_array(text: str) -> int:
    """The most entries in any floating-point array of a compiled program, on one device."""
    shapes = re.findall(r"f(?:16|32)\[([\d,]+)\]", text)
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


def _traced(jaxpr: Any, platform: str, period: int) -> Counter[str]:
    total = Counter[str]()
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            summed = (equation.invars[0].aval.shape[i] for i in params["dimension_numbers"][0][0])
            total.update(flops=2 * equation.outvars[0].aval.size * math.prod(summed))
        if name == "while":
            raise ValueError("Cannot count a loop whose length is not known.")
        inner = [(params[key], 1.0) for key in ("jaxpr", "call_jaxpr") if key in params]
        if name == "scan":
            unrolled = params["unroll"] is True or params["unroll"] in (0, params["length"])
            total.update(trips=0 if unrolled else params["length"])
            inner = [(params["jaxpr"], params["length"])]
        elif kinds := params.get("branches_platforms"):
            chosen = next(i for i, kind in enumerate(kinds) if kind is None or platform in kind)
            inner = [(params["branches"][chosen], 1)]
        elif name == "cond":
            inner = list(zip(params["branches"], (1 - 1 / period, 1 / period), strict=True))
        for body, times in inner:
            found = _traced(body, platform, period)
            total.update({k: v * times for k, v in found.items()})
            if name == "cond" and not params.get("branches_platforms"):
                total["conditional trips"] += found["trips"]
    return total


def traced_cost(function: Any, *args: Any, platform: str, period: int = 1) -> Counter[str]:
    """Matmul `flops` and loop `trips` of what `platform` is given to compile.

    `conditional trips` are those of loops inside a conditional. A condition counts as true once in
    each `period` steps.
    """
    return _traced(jax.make_jaxpr(function)(*args), platform, period)


def arrays(text: str) -> list[tuple[list[int], int]]:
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


def received_bytes(op: str, shape: str, rest: str, devices: int) -> float:
    """Bytes that reach one chip, with ring algorithms."""
    n, sizes = _group_size(rest, devices), [size for _, size in arrays(shape)]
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


def compiled_cost(text: str, devices: int, period: int = 1) -> Counter[str]:
    """One chip's `flops`, `passes` (FLOPs times bfloat16 passes), `bytes` received and `trips`.

    A condition counts as true once in each `period` steps.
    """
    bodies, entry = parse(text)
    seen: set[str] = set()

    def trips(rest: str) -> int:
        if known := re.search(r"known_trip_count\D+(\d+)", rest):
            return int(known[1])
        # Every loop here counts from 0 to the one constant in its condition.
        condition = bodies[re.search(r"condition=%([\w.-]+)", rest)[1]]
        (limit,) = (
            x.rest for x in condition.values() if x.op == "constant" and x.shape.startswith("s32[]")
        )
        return int(limit.partition(")")[0])

    def cost(name: str) -> Counter[str]:
        shapes, total = {key: x.shape for key, x in bodies[name].items()}, Counter[str]()
        for shape, op, rest in bodies[name].values():
            if op == "convolution":
                lhs, rhs = (arrays(shapes[x])[0][0] for x in re.findall(r"%([\w.-]+)", rest)[:2])
                flops = _convolution_flops(arrays(shape)[0][0], lhs, rhs, rest)
                precision = re.search(r"operand_precision=\{(\w+)", rest)
                total.update(
                    flops=flops, passes=flops * _PASSES.get(precision[1] if precision else "", 1)
                )
            elif received := received_bytes(op, shape, rest, devices):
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
            times = [1 - 1 / period, 1 / period] if branches else [1.0] * len(called)
            if op == "while":
                times = [trips(rest)]
                total.update(trips=times[0])
            for inner, share in zip(map(cost, called), times, strict=True):
                total.update({k: v * share for k, v in inner.items()})
        return total

    return cost(entry)
