"""Asks for the protocol's runs, and trains those that have no record."""

import dataclasses
import sys
import time

import numpy as np

from benchmarks.finetune import protocol
from benchmarks.finetune.protocol import Run
from benchmarks.study.records import RESULTS, Record, Records

RECORDS = RESULTS.with_name("finetune.jsonl")


@dataclasses.dataclass
class Study:
    """With `stored`, nothing is trained, and records are taken whatever text made them."""

    records: Records
    stored: bool = False

    def run(self, name: str, run: Run) -> Record:
        setting = protocol.SETTINGS[name]
        key = run._asdict() | {"options": dict(run.options), "setting": name, "size": list(setting)}
        if self.stored:
            return self.records.get(key, None, dict)

        from benchmarks.finetune import runs, texts  # Reading the records needs no PyTorch.

        def train() -> Record:
            start, found = time.monotonic(), runs.fine_tune(setting, run)
            seconds = time.monotonic() - start
            print(f"{name} {run}: {found['loss']:.4f}, {seconds:.0f} s", file=sys.stderr)
            return found

        both = setting.text, protocol.OLD_TEXT
        digests = [texts.load(text, setting.model, setting.context).digest() for text in both]
        return self.records.get(key, {"tokens": digests}, train)

    def points(self, name: str, runs: list[Run], seed: int) -> np.ndarray:
        """A row of (loss, forgetting) for each run."""
        found = [self.run(name, run._replace(seed=seed)) for run in runs]
        return np.array([[record["loss"], record["forgetting"]] for record in found])

    def chosen(self, name: str, arm_name: str) -> list[Run]:
        """The arm's runs that the report seeds repeat."""
        arm = protocol.ARMS[arm_name]
        runs = [run for run in arm.sweep if run.factor == arm.factor]
        if arm.best:
            sweep, source = list(arm.sweep), protocol.TUNED_ON.get(name, name)
            best = arm.best(self.points(source, sweep, protocol.TUNING_SEED))
            runs += [sweep[index] for index in best]
        return sorted(dict.fromkeys(runs), key=lambda run: run.factor)

    def curve(self, name: str, arm: str, seed: int) -> np.ndarray:
        """A rival's points. They always include default AdamW's, and a frozen head's."""
        runs = list(protocol.ARMS[arm].sweep)
        if seed != protocol.TUNING_SEED:
            runs = [*self.chosen(name, "adamw"), *self.chosen(name, arm)]
        return self.points(name, [*protocol.ARMS["frozen"].sweep, *runs], seed)
