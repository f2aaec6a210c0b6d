"""Which runs the protocol asks for, their records, and what tuning chooses from them."""

import sys
import time
from pathlib import Path

from benchmarks.finetune import protocol
from benchmarks.finetune.protocol import Arm, Options, Run
from benchmarks.study.records import RESULTS, Record, Records

RECORDS = RESULTS.with_name("finetune.jsonl")


def _key(name: str, run: Run) -> Record:
    size = list(protocol.SETTINGS[name])
    return run._asdict() | {"options": dict(run.options), "setting": name, "size": size}


def make(path: Path, name: str, run: Run) -> None:
    """Trains, unless this run on these tokens has a record."""
    from benchmarks.finetune import runs, texts  # Reading the records needs no PyTorch.

    def train() -> Record:
        start, found = time.monotonic(), runs.fine_tune(setting, run)
        print(
            f"{name} {run}: {found['loss']:.4f}, {time.monotonic() - start:.0f} s", file=sys.stderr
        )
        return found

    setting = protocol.SETTINGS[name]
    both = (
        texts.load(x, setting.model, setting.context) for x in (setting.text, protocol.OLD_TEXT)
    )
    Records(path).get(_key(name, run), {"tokens": [text.digest() for text in both]}, train)


def sweep(arm: Arm, options: Options, seed: int) -> list[Run]:
    factors = (0,) if arm.head == "frozen" else protocol.FACTORS
    return [Run(arm.head, options, factor, seed) for factor in factors]


def tuning_runs(arm: Arm) -> list[Run]:
    return [run for options in arm.grid for run in sweep(arm, options, protocol.TUNING_SEED)]
