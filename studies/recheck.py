"""Repeats `paced`'s runs in some settings on today's rules, beside the studies' stored records."""

import dataclasses
import functools

from studies import report
from studies.fine_tuning import protocol, study
from studies.pretraining.study import Study
from studies.runner import Runner

_FILE = "rechecked"
_FINE_TUNING = "lora-german", "lora-gpt2-finnish", "head-smol-finnish", "added-tokens"
_PRETRAINING = "code", "tied", "dense"


def fine_tuning(runner: Runner) -> None:
    stored = dataclasses.replace(runner, stored=True)

    def row(setting: protocol.Setting) -> list[object]:
        before, adamw = study.reported(stored, setting, [protocol.LINE, protocol.ADAMW]).values()
        now = [
            study.record(runner, setting, protocol.LINE, x, _FILE) for x in protocol.REPORT_SEEDS
        ]
        theirs, then, ours = (report.values(x, "forgetting").mean() for x in (adamw, before, now))
        changes = (report.paired(now, before, key) or "None" for key in ("loss", "forgetting"))
        return [*changes, f"{(theirs - ours) / (theirs - then):.0%}"]

    header = ["Setting", "Change of the loss", "Of the forgetting", "Gain over AdamW that is kept"]
    rows = ((x, functools.partial(row, protocol.SETTINGS[x])) for x in _FINE_TUNING)
    report.print_rows(header, rows)


def pretraining(runner: Runner) -> None:
    stored, today = Study(dataclasses.replace(runner, stored=True)), Study(runner, _FILE)

    def row(name: str) -> list[object]:
        options, seeds = stored.options(name, "paced"), stored.settings[name].seeds
        now = [today.run(name, "paced", options, seed) for seed in seeds]
        return [report.paired(now, stored.report(name, "paced")) or "None"]

    rows = ((x, functools.partial(row, x)) for x in _PRETRAINING)
    report.print_rows(["Setting", "Change of the loss"], rows)
