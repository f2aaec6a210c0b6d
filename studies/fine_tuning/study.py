"""Asks for a setting's runs, and trains those that have no record."""

import functools
from collections.abc import Callable

import numpy as np

from studies.fine_tuning import protocol, search
from studies.fine_tuning.protocol import ADAFACTOR, ADAMW, FROZEN, LEAN, PACED, Arm, Setting
from studies.runner import RULES, Record, Runner

FILE = "fine_tuning"
Results = dict[Arm, list[Record]]  # One record for each report seed.
Curves = dict[str, Callable[[search.Point], list[Arm]]]


def key(setting: Setting, arm: Arm, seed: int) -> Record:
    """What a record says of its run. A vocabulary of 0 is the whole one.

    The usual start is left out, since most records were made before there was another.
    """
    found = setting._asdict() | {"vocabulary": 0} | arm._asdict()
    if setting.start == "mean":
        del found["start"]
    return found | {"options": dict(arm.options), "seed": seed}


def record(runner: Runner, setting: Setting, arm: Arm, seed: int, file: str = FILE) -> Record:
    def source() -> Record:
        from studies.fine_tuning import texts  # Reading the records needs no model.

        model = protocol.MODELS[setting.model]
        both = (texts.load(x, model, protocol.CONTEXT) for x in (setting.text, "News"))
        return {"tokens": [x.digest() for x in both]} | (RULES if arm.head in protocol.OURS else {})

    def make() -> Record:
        from studies.fine_tuning import runs

        return runs.fine_tune(setting, arm, seed)

    return runner.get(file, key(setting, arm, seed), source, make)


def on_tuning_seed(runner: Runner, setting: Setting) -> search.Point:
    @functools.cache
    def point(arm: Arm) -> np.ndarray:
        found = record(runner, setting, arm, protocol.TUNING_SEED)
        return np.array([found["loss"], found["forgetting"]])

    return point


UNTUNED = {"`lean`": LEAN, "`paced`": PACED, "Default AdamW": ADAMW, "Frozen head": FROZEN}
# A tuned rival's first two learning rates straddle `lean`'s loss on the tuning seed, and the tables
# show the first. A third keeps the curve going past that loss on every other seed.
_TUNED: Curves = {
    "Tuned AdamW": lambda point: search.tuned_adamw(point, "adamw").at(1, 0, 4),
    "Adafactor": lambda point: search.matched(point, ADAFACTOR).at(1, 0),
}
_TUNED_IN_BFLOAT16: Curves = {
    "Tuned AdamW, rounded stochastically": (
        lambda point: search.tuned_adamw(point, "rounding-adamw").at(1, 0, 4)
    ),
}


def _tuned(setting: Setting) -> Curves:
    return _TUNED | _TUNED_IN_BFLOAT16 if setting.dtype == "bfloat16" else _TUNED


def titles(setting: Setting) -> list[str]:
    return [*UNTUNED, *_tuned(setting)]


def curve(runner: Runner, setting: Setting, title: str) -> list[Arm]:
    """The arms of one of `titles(setting)`. A rival that needs tuning is tuned first."""
    if title in UNTUNED:
        return [UNTUNED[title]]
    return _tuned(setting)[title](on_tuning_seed(runner, setting))


def reported(runner: Runner, setting: Setting, arms: list[Arm]) -> Results:
    # A seed's runs share its batches and hidden states, so they are made together.
    seeds = [[record(runner, setting, x, seed) for x in arms] for seed in protocol.REPORT_SEEDS]
    return {arm: list(runs) for arm, *runs in zip(arms, *seeds, strict=True)}


def results(runner: Runner, setting: Setting) -> tuple[dict[str, list[Arm]], Results]:
    """Each optimizer's arms, and all the runs that the setting reports."""
    by_title = {title: curve(runner, setting, title) for title in titles(setting)}
    arms = [arm for curve in by_title.values() for arm in curve]
    return by_title, reported(runner, setting, arms + [protocol.LEAN_IN_HALF] * bool(setting.added))
