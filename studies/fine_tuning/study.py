"""Asks for runs, and trains those that have no record."""

import numpy as np

from studies.fine_tuning import protocol
from studies.fine_tuning.protocol import Run, Setting
from studies.runner import RULES, Record, Runner


def record(runner: Runner, setting: Setting, run: Run) -> Record:
    def source() -> Record:
        from studies.fine_tuning import texts  # Reading the records needs no model.

        both = (texts.load(x, setting.model, protocol.CONTEXT) for x in (setting.text, "news"))
        return {"tokens": [text.digest() for text in both]} | RULES

    def make() -> Record:
        from studies.fine_tuning import runs

        return runs.fine_tune(setting, run)

    key = setting._asdict() | run._asdict() | {"options": dict(run.options)}
    return runner.get("fine_tuning", key, source, make)


def results(runner: Runner, setting: Setting, runs: list[Run], *keys: str) -> np.ndarray:
    """An array of (report seed, run, key). A seed's runs share its batches."""
    each = (
        [record(runner, setting, x._replace(seed=s)) for x in runs] for s in protocol.REPORT_SEEDS
    )
    return np.array([[[found[key] for key in keys] for found in seed] for seed in each])
