"""Repeats some pretraining runs of `paced` on today's rules, beside the stored records."""

import dataclasses
import functools

from studies import report
from studies.pretraining.study import Study
from studies.runner import Runner

_FILE = "rechecked"
_PRETRAINING = "code", "tied", "dense"


def pretraining(runner: Runner) -> None:
    stored, today = Study(dataclasses.replace(runner, stored=True)), Study(runner, _FILE)

    def row(name: str) -> list[object]:
        options, seeds = stored.options(name, "paced"), stored.settings[name].seeds
        now = [today.run(name, "paced", options, seed) for seed in seeds]
        return [report.paired(now, stored.report(name, "paced")) or "None"]

    rows = ((x, functools.partial(row, x)) for x in _PRETRAINING)
    report.print_rows(["Setting", "Change of the loss"], rows)
