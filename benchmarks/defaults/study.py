"""Asks for runs, and trains those that have no record."""

import dataclasses
import sys
import time

import numpy as np

from benchmarks.defaults import protocol
from benchmarks.defaults.protocol import Run, Setting
from benchmarks.study.records import RESULTS, Record, Records

RECORDS = RESULTS.with_name("defaults.jsonl")


@dataclasses.dataclass
class Study:
    """With `stored`, nothing is trained."""

    records: Records
    stored: bool = False

    def run(self, setting: Setting, run: Run) -> Record:
        key = setting._asdict() | run._asdict() | {"options": dict(run.options)}
        if self.stored:
            return self.records.get(key, None, dict)

        from benchmarks.defaults import runs, texts  # Reading the records needs no model.

        def train() -> Record:
            start, found = time.monotonic(), runs.fine_tune(setting, run)
            print(f"{key}: {found}, {time.monotonic() - start:.0f} s", file=sys.stderr)
            return found

        both = (texts.load(x, setting.model, protocol.CONTEXT) for x in (setting.text, "news"))
        return self.records.get(key, {"tokens": [text.digest() for text in both]}, train)

    def results(self, setting: Setting, runs: list[Run], *keys: str) -> np.ndarray:
        """An array of (report seed, run, key). A seed's runs share its batches."""
        each = (
            [self.run(setting, x._replace(seed=s)) for x in runs] for s in protocol.REPORT_SEEDS
        )
        return np.array([[[record[key] for key in keys] for record in seed] for seed in each])
