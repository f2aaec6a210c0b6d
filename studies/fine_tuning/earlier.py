"""The tables of an earlier form of the study, which the manual still quotes. They only print.

Its subject was `paced` at version 0.4.0, and most of its settings cut the vocabulary.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from studies.fine_tuning import curves, protocol, search, study, tables
from studies.fine_tuning.protocol import ADAFACTOR, ADAMW, FROZEN, LEAN, PACED, Arm, Setting
from studies.fine_tuning.study import Results
from studies.report import interval, paired, print_rows, signed, values, with_interval
from studies.runner import Record, Runner

_FILE, _CUT = "fine_tuning_earlier", 8192
_NO_CARRY = Arm("no-carry")
_SEEN = {"Pythia-14m", "DistilGPT2", "German"}  # The constants of `paced` were chosen on these.


class _Case(NamedTuple):
    setting: Setting
    vocabulary: int = 0

    @property
    def title(self) -> str:
        text = tables.title(self.setting).removesuffix(" from the mean")
        for name in {self.setting.model, self.setting.text} - _SEEN:
            text = text.replace(name, f"{name}†")
        return text + " ‡" * bool(self.vocabulary)


def _case(name: str, vocabulary: int = 0) -> _Case:
    return _Case(protocol.SETTINGS[name], vocabulary)


_CASES = {
    "head-german": _Case(Setting("Pythia-14m", "German", "head", 600), _CUT),
    "head-chinese": _case("head-chinese"),
    "head-speeches": _Case(Setting("Pythia-14m", "Speeches", "head", 150), _CUT),
    **{x: _case(x, _CUT) for x in ("head-70m-finnish", "head-gpt2-german", "head-smol-finnish")},
    "lora-german": _case("lora-german"),
    "lora-speeches": _Case(Setting("Pythia-14m", "Speeches", "lora", 100), _CUT),
    "lora-gpt2-finnish": _case("lora-gpt2-finnish", _CUT),
    "all-finnish": _case("all-finnish"),
    "all-speeches": _Case(Setting("Pythia-14m", "Speeches", "all", 100), _CUT),
    **{x: _case(x) for x in ("added-tokens", "bfloat16")},
}


def _record(runner: Runner, case: _Case, arm: Arm, seed: int, file: str = "") -> Record:
    """A rival's run with the whole vocabulary still holds, so it is among the study's records."""
    holds = not case.vocabulary and arm.head not in (PACED.head, _NO_CARRY.head)
    key = study.key(case.setting, arm, seed) | {"vocabulary": case.vocabulary}
    stored = dataclasses.replace(runner, stored=True)
    return stored.get(file or (study.FILE if holds else _FILE), key, dict, dict)


def _reported(runner: Runner, case: _Case, arms: list[Arm], file: str = "") -> Results:
    return {x: [_record(runner, case, x, y, file) for y in protocol.REPORT_SEEDS] for x in arms}


def _rivals(runner: Runner, case: _Case) -> list[Arm]:
    """They were tuned to `paced`'s loss. The first is the tuned AdamW."""

    @functools.cache
    def point(arm: Arm) -> np.ndarray:
        found = _record(runner, case, PACED if arm == LEAN else arm, protocol.TUNING_SEED)
        return np.array([found["loss"], found["forgetting"]])

    arms = [*search.tuned_adamw(point, "adamw").at(1, 0, 4, 7), *ADAMW.at(0, 3, 6), FROZEN]
    arms += search.matched(point, ADAFACTOR).at(1, 0, 4)
    if case.setting.dtype == "bfloat16":
        arms += search.matched(point, ADAMW).at(1, 0)
        arms += search.tuned_adamw(point, "rounding-adamw").at(1, 0, 4, 7)
    return arms


def _by_case(header: list[str], row: Callable[[_Case], list[object]]) -> None:
    rows = ((x.title, functools.partial(row, x)) for x in _CASES.values())
    print_rows(["Setting", *header], rows)


def against_tuned(runner: Runner) -> None:
    def row(case: _Case) -> list[object]:
        rivals = _rivals(runner, case)
        results = _reported(runner, case, rivals)
        ours = (results | {PACED: x} for x in _reported(runner, case, [PACED, _NO_CARRY]).values())
        leads = (with_interval(tables.leads(x, PACED)) for x in ours)
        return [*(tables.means(results, x) for x in (FROZEN, rivals[0])), *leads]

    _by_case(["Frozen head", "Tuned AdamW", "`paced`'s lead", "With `carry=False`"], row)


def against_default(runner: Runner) -> None:
    """Where `paced`'s whole run falls short of AdamW's loss, its higher learning rates go on."""
    lengths = np.array([0.25, 0.5, 1.0])
    arms = [*(PACED._replace(length=x) for x in lengths), *PACED.at(3, 6)]

    def row(case: _Case) -> list[object]:
        results = _reported(runner, case, [ADAMW, *arms])
        pairs = list(zip(values(results[ADAMW], "loss"), tables.points(results, arms), strict=True))
        steps = np.array([curves.at_loss(x, y[: len(lengths), 0], lengths) for x, y in pairs])
        forgetting = np.array([curves.at_loss(x, *y.T) for x, y in pairs])
        return [
            *(tables.means(results, x) for x in (ADAMW, PACED)),
            paired(results[PACED], results[ADAMW]),
            "Over 100%"
            if np.isnan(steps).any()
            else signed("{:.0%} ± {:.0%}".format(*interval(steps))),
            "Not reached" if np.isnan(forgetting).any() else with_interval(forgetting),
        ]

    header = ["Default AdamW", "`paced`", "Our loss, less AdamW's", "Our steps to AdamW's loss"]
    _by_case([*header, "Our forgetting at that loss"], row)


def cut_vocabulary(runner: Runner) -> None:
    """What cutting the vocabulary changed. Each setting keeps the arms that were tuned for it."""

    def row(case: _Case, size: int) -> list[object]:
        arms = [*PACED.at(0, 3), ADAMW, _rivals(runner, case)[0]]
        results = _reported(runner, case._replace(vocabulary=size), arms)
        return [tables.means(results, x) for x in arms]

    names = [
        "head-chinese",
        "lora-german",
        "head-70m-finnish",
        "head-gpt2-german",
        "head-smol-finnish",
    ]
    rows = (
        (f"{_case(x).title}, {size or 'all'} tokens", functools.partial(row, _CASES[x], size))
        for x in names
        for size in (0, _CUT)
    )
    print_rows(["Setting", "`paced`", "`paced` × 2.83", "Default AdamW", "Tuned AdamW"], rows)


def lean(runner: Runner) -> None:
    """`lean` with the whole vocabulary, beside the rivals that were tuned to `paced`'s loss."""

    def row(name: str) -> list[object]:
        case, rivals = _case(name), _rivals(runner, _CASES[name])
        if _CASES[name].vocabulary:
            rivals = [
                ADAMW,
                *(rivals[0].at(0, -1) if case.setting.trained == "lora" else rivals[:1]),
            ]
        results = _reported(runner, case, rivals) | _reported(runner, case, [LEAN], "lean")
        if case.setting.trained == "head":
            results[FROZEN] = [{"loss": 0, "forgetting": 0}] * len(protocol.REPORT_SEEDS)
        return [
            *(tables.means(results, x) for x in (ADAMW, LEAN)),
            with_interval(tables.leads(results, LEAN)),
            ", ".join(f"{values(results[x], 'log_odds').max():.2f}" for x in (LEAN, ADAMW)),
        ]

    names = ["added-tokens", "head-chinese", "lora-german", "head-70m-finnish"]
    names += ["head-gpt2-german", "head-smol-finnish", "lora-gpt2-finnish"]
    header = ["Setting", "Default AdamW", "`lean`", "Lead over the rivals' curve"]
    rows = ((_case(x).title.replace("†", ""), functools.partial(row, x)) for x in names)
    print_rows([*header, "Largest change of log-odds, ours and AdamW's"], rows)


def rechecked(runner: Runner) -> None:
    """`paced` at version 0.5.0, against these records."""

    def row(case: _Case) -> list[object]:
        before, adamw = _reported(runner, case, [PACED, ADAMW]).values()
        now = _reported(runner, case, [PACED], "rechecked")[PACED]
        theirs, then, ours = (values(x, "forgetting").mean() for x in (adamw, before, now))
        changes = (paired(now, before, key) or "None" for key in ("loss", "forgetting"))
        return [*changes, f"{(theirs - ours) / (theirs - then):.0%}"]

    names = "lora-german", "lora-gpt2-finnish", "head-smol-finnish", "added-tokens"
    header = ["Setting", "Change of the loss", "Of the forgetting", "Gain over AdamW that is kept"]
    print_rows(header, ((x, functools.partial(row, _CASES[x])) for x in names))
