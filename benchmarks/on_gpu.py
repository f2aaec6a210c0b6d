"""Checks, tests and trains on this machine's GPU, and writes one table to paste into a report.

    make test-gpu [STAGES="check tests compare"]

It needs no network. Each stage can run alone, and the table has every stage that has run.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]


class Sizes(NamedTuple):
    heads: list[tuple[int, int]]
    tests: list[str]
    model: str


class Row(NamedTuple):
    subject: str
    passed: bool
    figures: str


REAL = Sizes(
    [(32000, 512), (50257, 768), (262144, 4096)],
    ["tests/library"],
    # 101M parameters. The data is Python's own library, so nothing is downloaded.
    "--vocab-size 32768 --model.layers 12 --model.width 640 --model.head-width 64 --context 512 "
    "--batch-size 16 --loss-tokens 8192 --dtype bfloat16 --steps 300 --eval-every 300 "
    "--body.learning-rate 0.008 --embedding.learning-rate 0.004 --adamw.learning-rate 0.004 "
    "--paced.learning-rate 0.004 --lean.learning-rate 0.004 --adamw.weight-decay 0",
)
TINY = Sizes(
    [(300, 16)],
    ["tests/library/test_centring.py", "-k", "paced"],
    f"--data {ROOT / 'README.md'} {ROOT / 'CHANGELOG.md'} --vocab-size 288 --model.layers 1 "
    "--model.width 16 --model.head-width 8 --context 16 --batch-size 8 --steps 10 --eval-batches 1",
)


def _python(*args: str) -> subprocess.CompletedProcess[str]:
    """Each job has a process of its own, so that it finds the device's memory free."""
    settings = {"XLA_FLAGS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_PLATFORMS": ""}
    command, lines = [sys.executable, "-u", *args], []
    with subprocess.Popen(
        command, cwd=ROOT, env=settings | os.environ, stdout=subprocess.PIPE, text=True
    ) as job:
        for line in job.stdout or ():  # A stage takes minutes, so its output is shown as it comes.
            print(line, end="", file=sys.stderr)
            lines.append(line)
    return subprocess.CompletedProcess(command, job.returncode, "".join(lines))


def check(sizes: Sizes) -> Iterator[Row]:
    for height, width in sizes.heads:
        for dtype in ("float32", "bfloat16"):
            done = _python("-m", "hilbert_head.check", str(height), str(width), "--dtype", dtype)
            times = re.findall(r"^\| (\S+) \| (\d[\d.e+-]*) \|", done.stdout, re.MULTILINE)
            failed = re.findall(r"^\| (.*?) \| (.*?) \|.*FAILED", done.stdout, re.MULTILINE)
            figures = [f"{name} {ms} ms" for name, ms in times]
            figures += [f"FAILED: {name}, {measure}" for name, measure in failed]
            problem = "It does not fit." if done.returncode == 2 else "It stopped early."
            subject = f"{height} × {width}, {dtype}"
            yield Row(subject, done.returncode == 0, "; ".join(figures) or problem)


def tests(sizes: Sizes) -> Iterator[Row]:
    # Compiling takes most of the time, and that runs on the host's cores.
    workers = str(min(os.cpu_count() or 1, 16))
    done = _python("-m", "pytest", "-q", "-n", workers, "--dist", "worksteal", *sizes.tests)
    summary = done.stdout.strip().rpartition("\n")[2]
    yield Row("The library's tests", done.returncode == 0, summary)


def compare(sizes: Sizes) -> Iterator[Row]:
    for head in ("adamw", "lean", "paced"):
        program = f"from benchmarks.on_gpu import train; train({head!r}, {sizes.model!r})"
        done = _python("-c", program)
        yield Row(head, done.returncode == 0, done.stdout.strip().rpartition("\n")[2])


def train(head: str, flags: str) -> None:
    """Runs `hilbert-head compare` on one head, and prints its loss, step time and peak memory."""
    from unittest import mock

    import jax

    from hilbert_head import cli
    from hilbert_head.cli.train.step import Program

    step, starts, sizes = Program.step, [], set()

    def timed(program: Program, *args: Any) -> Any:
        # The loop waits for each loss one step later, so these times follow the device's.
        starts.append(time.perf_counter())
        sizes.add(program.parameter_count)
        return step(program, *args)

    with tempfile.TemporaryDirectory() as out, mock.patch.object(Program, "step", timed):
        args = ["compare", *flags.split(), "--heads", head, "--out", out, "--checkpoint-every", "0"]
        if status := cli.main(args):
            sys.exit(status)
        last = json.loads(Path(out, head, "metrics.jsonl").read_text().splitlines()[-1])
    # A mean over eight steps counts one refresh of `paced`'s preconditioner.
    seconds = statistics.median(b - a for a, b in zip(starts, starts[8:], strict=False)) / 8
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    memory = f"{peak / 2**30:.2f} GiB at the peak" if peak else "no figure for the memory"
    print(
        f"{max(sizes):,} parameters; loss {last['val_loss']:.3f}; {1e3 * seconds:.1f} ms; {memory}"
    )


STAGES = {stage.__name__: stage for stage in (check, tests, compare)}


def main(args: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}")
    parser.add_argument(
        "--tiny", action="store_true", help="rehearse at a tiny size, on any device"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu")
    flags = parser.parse_args(args)
    if unknown := set(flags.stages) - set(STAGES):
        parser.error(f"There is no stage {unknown.pop()}. Choose from {', '.join(STAGES)}.")
    probe = "import jax; x = jax.devices()[0]; print(x.platform, x.device_kind, jax.__version__)"
    platform, _, device = _python("-c", probe).stdout.strip().partition(" ")
    if platform != "gpu" and not flags.tiny:
        print(
            f"There is no GPU: {sys.executable} sees {device or 'no JAX'}. Install JAX for CUDA, "
            "or rehearse on a CPU with: make test-gpu STAGES=--tiny",
            file=sys.stderr,
        )
        return 2
    flags.out.mkdir(parents=True, exist_ok=True)
    passed = True
    for name in flags.stages or STAGES:
        start, rows = time.monotonic(), list(STAGES[name](TINY if flags.tiny else REAL))
        stage = f"{name} ({device}, {time.monotonic() - start:.0f} s)"
        lines = (
            f"| {stage} | {x.subject} | {'ok' if x.passed else 'FAILED'} | {x.figures} |\n"
            for x in rows
        )
        (flags.out / f"{name}.part").write_text("".join(lines))
        passed &= all(row.passed for row in rows)
    parts = (flags.out / f"{name}.part" for name in STAGES)
    table = "| Stage | Subject | Result | Figures |\n|---|---|---|---|\n"
    table += "".join(part.read_text() for part in parts if part.exists())
    (flags.out / "report.md").write_text(table)
    print(f"{table}\nThis is also in {flags.out / 'report.md'}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
