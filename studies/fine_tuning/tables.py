"""The study's tables. Each asks for its runs, so printing it also trains them."""

import functools
from collections.abc import Callable

import numpy as np

from studies.fine_tuning import curves, protocol, search, study
from studies.fine_tuning.protocol import ADAMW, LINE, NO_CARRY, Arm, Setting
from studies.fine_tuning.study import Results
from studies.report import interval, print_rows, signed, values, with_interval
from studies.runner import Runner

_TRAINED = {"head": "Head alone", "lora": "LoRA and head", "all": "Everything"}


def title(setting: Setting) -> str:
    """† marks what had no part in choosing the defaults, and ‡ a vocabulary that was cut."""
    names = [x + "†" * (x not in protocol.SEEN) for x in (setting.model, setting.text)]
    names += ["added tokens"] * bool(setting.added) + ["bfloat16"] * (setting.dtype == "bfloat16")
    return f"{_TRAINED[setting.trained]}: {', '.join(names)}" + " ‡" * bool(setting.vocabulary)


def points(results: Results, arms: list[Arm]) -> np.ndarray:
    """An array of (seed, arm, loss and forgetting)."""
    return np.array([[values(results[x], key) for x in arms] for key in ("loss", "forgetting")]).T


def means(results: Results, arm: Arm) -> str:
    return signed(", ".join(f"{x:+.3f}" for x in points(results, [arm]).mean(axis=(0, 1))))


def _percent(shares: np.ndarray) -> str:
    return signed("{:.0%} ± {:.0%}".format(*interval(shares)))


def _lead(results: Results, ours: Arm) -> str:
    rivals = [x for x in results if x.head not in protocol.OURS]
    seeds = points(results, [ours, *rivals])
    return with_interval(np.array([curves.lead(x[0], x[1:]) for x in seeds]))


def _by_setting(header: list[str], row: Callable[[Setting], list[object]]) -> None:
    rows = ((title(x), functools.partial(row, x)) for x in protocol.SETTINGS.values())
    print_rows(["Setting", *header], rows)


def against_tuned(runner: Runner) -> None:
    def row(setting: Setting) -> list[object]:
        by_title, results = study.results(runner, setting)
        arms = protocol.FROZEN, by_title["Tuned AdamW"][0]
        return [*(means(results, x) for x in arms), _lead(results, LINE), _lead(results, NO_CARRY)]

    _by_setting(["Frozen head", "Tuned AdamW", "`paced`'s lead", "With `carry=False`"], row)


def against_default(runner: Runner) -> None:
    """Where `paced`'s whole run falls short of AdamW's loss, its higher learning rates go on."""

    def row(setting: Setting) -> list[object]:
        arms = [*protocol.SHORTER, *protocol.LINES]
        results = study.reported(runner, setting, [ADAMW, *arms])
        adamw, lengths = points(results, [ADAMW])[:, 0, 0], np.array([x.length for x in arms[:3]])
        pairs = list(zip(adamw, points(results, arms), strict=True))
        steps = np.array([curves.at_loss(x, y[: len(lengths), 0], lengths) for x, y in pairs])
        forgetting = np.array([curves.at_loss(x, *y.T) for x, y in pairs])
        return [
            *(means(results, x) for x in (ADAMW, LINE)),
            with_interval(points(results, [LINE])[:, 0, 0] - adamw),
            "Over 100%" if np.isnan(steps).any() else _percent(steps),
            "Not reached" if np.isnan(forgetting).any() else with_interval(forgetting),
        ]

    header = ["Default AdamW", "`paced`", "Our loss, less AdamW's", "Our steps to AdamW's loss"]
    _by_setting([*header, "Our forgetting at that loss"], row)


def epsilon(runner: Runner) -> None:
    """`paced`'s lead on the tuning seed over AdamW at β1 = 0.9, for each ε that was tried."""

    def row(setting: Setting) -> list[object]:
        tried = search.adamw_trials(study.on_tuning_seed(runner, setting), "adamw")
        leads = {x.options: signed(f"{lead:+.3f}") for x, lead in tried.items()}
        return [leads.get(protocol.adamw(eps=eps).options, "") for eps in search.EPSILONS]

    _by_setting([f"ε = {x:g}" for x in search.EPSILONS], row)


def forms(runner: Runner) -> None:
    """Other forms of the rule on the tuning seed, each where it first reaches `paced`'s loss."""

    def row(name: str, form: Arm) -> list[object]:
        chosen = protocol.SETTINGS[name]
        point = study.on_tuning_seed(runner, chosen)
        (arm,) = [LINE] if form == LINE else search.matched(point, form).at(1)
        rival = np.array(list(map(point, search.tuned_adamw(point, "adamw").at(0, 1, 2))))
        change = study.record(runner, chosen, arm, protocol.TUNING_SEED)["log_odds"]
        figures = *point(arm), curves.lead(point(arm), rival)
        return [f"× {arm.factor:.3g}", *(signed(f"{x:+.3f}") for x in figures), f"{change:.2f}"]

    columns = ["Learning rate", "Loss", "Forgetting", "Lead", "Largest change of log-odds"]
    for name in protocol.FORMS_TRIED_ON:
        arms = {"`paced`": LINE} | protocol.OTHER_FORMS
        rows = ((key, functools.partial(row, name, x)) for key, x in arms.items())
        print_rows([title(protocol.SETTINGS[name]), *columns], rows)


def cut_vocabulary(runner: Runner) -> None:
    """What cutting the vocabulary changes. Each setting keeps the arms that were tuned for it."""

    def row(chosen: Setting, size: int) -> list[object]:
        by_title, _ = study.results(runner, chosen)
        arms = [LINE, faster, ADAMW, by_title["Tuned AdamW"][0]]
        results = study.reported(runner, chosen._replace(vocabulary=size), arms)
        return [means(results, x) for x in arms]

    def named(chosen: Setting, size: int) -> str:
        return f"{title(chosen._replace(vocabulary=0))}, {size or 'all'} tokens"

    faster = protocol.LINES[1]
    compared = ["`paced`", f"`paced` × {faster.factor:.3g}", "Default AdamW", "Tuned AdamW"]
    rows = (
        (named(chosen, size), functools.partial(row, chosen, size))
        for chosen in map(protocol.SETTINGS.__getitem__, protocol.CUT_TRIED_ON)
        for size in (0, protocol.CUT)
    )
    print_rows(["Setting", *compared], rows)


def setting(runner: Runner, name: str) -> None:
    chosen = protocol.SETTINGS[name]
    found = functools.cache(lambda: study.results(runner, chosen))

    def row(name: str) -> list[object]:
        arm = found()[0][name][0]
        runs, options = found()[1][arm], dict(arm.options)
        told = [f"× {arm.factor:.3g}"] * (arm != protocol.FROZEN)
        told += [f"β1 {options['b1']:g}, ε {options['eps']:g}"] if options else []
        added = (
            [with_interval(values(runs, "added") - values(runs, "added_before"))]
            if chosen.added
            else []
        )
        return [
            ", ".join(told),
            *(with_interval(values(runs, key)) for key in ("loss", "forgetting")),
            *added,
            f"{values(runs, 'log_odds').max():.2f}",
            f"{runs[0]['state']:,}",
        ]

    header = [title(chosen), "Options", "Loss", "Forgetting"]
    header += ["Loss on added tokens"] * bool(chosen.added)
    header += ["Largest change of log-odds", "State, bytes"]
    print_rows(header, ((x, functools.partial(row, x)) for x in study.curves_of(chosen)))
