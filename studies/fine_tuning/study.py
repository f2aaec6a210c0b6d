"""Asks for a setting's runs, and trains those that have no record."""

import functools
from collections.abc import Callable

import numpy as np

from studies.fine_tuning import protocol, search
from studies.fine_tuning.protocol import ADAFACTOR, ADAMW, FROZEN, NO_CARRY, Arm, Setting
from studies.runner import RULES, Record, Runner

Results = dict[Arm, list[Record]]  # One record for each report seed.


def record(
    runner: Runner, setting: Setting, arm: Arm, seed: int, file: str = "fine_tuning"
) -> Record:
    def source() -> Record:
        from studies.fine_tuning import texts  # Reading the records needs no model.

        model = protocol.MODELS[setting.model]
        both = (texts.load(x, model, protocol.CONTEXT) for x in (setting.text, "News"))
        return {"tokens": [x.digest() for x in both]} | (RULES if arm.head in protocol.OURS else {})

    def make() -> Record:
        from studies.fine_tuning import runs

        return runs.fine_tune(setting, arm, seed)

    key = setting._asdict() | arm._asdict() | {"options": dict(arm.options), "seed": seed}
    return runner.get(file, key, source, make)


def on_tuning_seed(runner: Runner, setting: Setting) -> search.Point:
    @functools.cache
    def point(arm: Arm) -> np.ndarray:
        found = record(runner, setting, arm, protocol.TUNING_SEED)
        return np.array([found["loss"], found["forgetting"]])

    return point


# Each optimizer at several learning rates. A tuned one's first two straddle `paced`'s loss on the
# tuning seed, and the tables show the first.
_CURVES: dict[str, Callable[[search.Point], list[Arm]]] = {
    "`paced`": lambda _: protocol.LINES,
    "`carry=False`": lambda _: NO_CARRY.at(0, 3),
    "Default AdamW": lambda _: ADAMW.at(0, 3, 6),
    "Tuned AdamW": lambda point: search.tuned_adamw(point, "adamw").at(1, 0, 4, 7),
    "Adafactor": lambda point: search.matched(point, ADAFACTOR).at(1, 0, 4),
    "Frozen head": lambda _: [FROZEN],
}
_IN_BFLOAT16: dict[str, Callable[[search.Point], list[Arm]]] = {
    "AdamW, learning rate retuned": lambda point: search.matched(point, ADAMW).at(1, 0),
    "Tuned AdamW, rounded stochastically": (
        lambda point: search.tuned_adamw(point, "rounding-adamw").at(1, 0, 4, 7)
    ),
}


def curves_of(setting: Setting) -> dict[str, Callable[[search.Point], list[Arm]]]:
    return _CURVES | _IN_BFLOAT16 if setting.dtype == "bfloat16" else _CURVES


def reported(runner: Runner, setting: Setting, arms: list[Arm]) -> Results:
    # A seed's runs share its batches and hidden states, so they are made together.
    seeds = [[record(runner, setting, x, seed) for x in arms] for seed in protocol.REPORT_SEEDS]
    return {arm: list(runs) for arm, *runs in zip(arms, *seeds, strict=True)}


def results(runner: Runner, setting: Setting) -> tuple[dict[str, list[Arm]], Results]:
    point = on_tuning_seed(runner, setting)
    by_title = {title: curve(point) for title, curve in curves_of(setting).items()}
    arms = [*(arm for curve in by_title.values() for arm in curve), *protocol.SHORTER]
    return by_title, reported(runner, setting, arms)
