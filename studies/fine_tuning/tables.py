"""The study's tables. Each asks for its runs, so printing it also trains them."""

import functools
from collections.abc import Callable

import numpy as np

from studies.fine_tuning import curves, protocol, search, study
from studies.fine_tuning.protocol import ADAMW, FROZEN, LEAN, PACED, Arm, Setting
from studies.fine_tuning.study import Results
from studies.report import interval, print_rows, signed, values, with_interval
from studies.runner import Record, Runner

_TRAINED = {"head": "Head alone", "lora": "LoRA and head", "all": "Everything"}
_IN_HALF = "`lean` in half the steps"
_WITH_ADDED = [x for x in protocol.SETTINGS.values() if x.added]


def title(setting: Setting) -> str:
    """† marks what had no part in choosing the constants."""
    names = [x + "†" * (x in protocol.UNSEEN) for x in (setting.model, setting.text)]
    if setting.added:
        names += [f"{'markers' if setting.is_chat else 'added tokens'} from the {setting.start}"]
    names += ["bfloat16"] * (setting.dtype == "bfloat16")
    return f"{_TRAINED[setting.trained]}: {', '.join(names)}"


def points(results: Results, arms: list[Arm]) -> np.ndarray:
    """An array of (seed, arm, loss and forgetting)."""
    return np.array([[values(results[x], key) for x in arms] for key in ("loss", "forgetting")]).T


def _figures(*figures: float) -> str:
    return signed(", ".join(f"{x:+.3f}" for x in figures))


def means(results: Results, arm: Arm) -> str:
    return _figures(*points(results, [arm]).mean(axis=(0, 1)))


def leads(results: Results, ours: Arm) -> np.ndarray:
    """The lead on each seed, over all the rivals in `results`."""
    rivals = [x for x in results if x.head not in protocol.OURS]
    return np.array([curves.lead(x[0], x[1:]) for x in points(results, [ours, *rivals])])


def verdict(excess: np.ndarray) -> str:
    """`excess` says for each seed by how much a target was missed. Below zero it was met."""
    mean, noise = interval(excess)
    if abs(mean) <= noise:
        return "level"
    return "met" if mean < 0 else "**missed**"


def _by_setting(
    header: list[str], row: Callable[[Setting], list[object]], settings: list[Setting] | None = None
) -> None:
    chosen = settings or protocol.SETTINGS.values()
    print_rows(["Setting", *header], ((title(x), functools.partial(row, x)) for x in chosen))


def summary(runner: Runner) -> None:
    """The optimizers that get no tuning."""

    def row(setting: Setting) -> list[object]:
        results = study.reported(runner, setting, list(study.UNTUNED.values()))
        three = [results[x] for x in (LEAN, PACED, ADAMW)]
        return [
            *(means(results, x) for x in results),
            ", ".join(f"{values(x, 'log_odds').max():.2f}" for x in three),
            ", ".join(f"{x[0]['state'] / 1e6:.1f}" for x in three),
        ]

    _by_setting([*study.UNTUNED, "Largest change of log-odds", "State, MB"], row)


def wider(runner: Runner) -> None:
    def row(setting: Setting) -> list[object]:
        results = study.reported(runner, setting, [LEAN, ADAMW])
        excess = values(results[LEAN], "loss") - values(results[ADAMW], "loss")
        changes = ", ".join(f"{values(x, 'log_odds').max():.2f}" for x in results.values())
        return [*(means(results, x) for x in results), with_interval(excess), changes]

    header = ["`lean`", "Default AdamW", "Loss, less AdamW's", "Largest change of log-odds"]
    _by_setting(header, row, list(protocol.WIDER))


def targets(runner: Runner) -> None:
    """`lean` against each of its targets."""

    def lead(setting: Setting) -> str:
        found = leads(study.results(runner, setting)[1], LEAN)
        return f"{with_interval(found)}, {verdict(-found)}"

    def loss(setting: Setting, arm: Arm = LEAN) -> str:
        ours, theirs = study.reported(runner, setting, [arm, ADAMW]).values()
        excess = values(ours, "loss") - values(theirs, "loss")
        return f"{with_interval(excess)}, {verdict(excess)}"

    def forgetting(setting: Setting) -> str:
        arms = [LEAN, ADAMW, *[FROZEN] * (setting.trained != "head")]
        found = [values(x, "forgetting") for x in study.reported(runner, setting, arms).values()]
        ours, theirs = (x - sum(found[2:]) for x in found[:2])  # Less what the body causes.
        return f"{_figures(ours.mean(), theirs.mean())}, {verdict(ours - theirs / 2)}"

    def in_half(setting: Setting) -> str:
        return loss(setting, protocol.LEAN_IN_HALF) if setting.added else ""

    columns: dict[str, Callable[[Setting], str]] = {
        "Lead over the rivals' curve": lead,
        "Loss, less default AdamW's": loss,
        "Forgetting that the head causes, ours and AdamW's": forgetting,
        "Loss in half the steps, less AdamW's": in_half,
    }

    _by_setting(list(columns), lambda setting: [cell(setting) for cell in columns.values()])


def _reliable_at(runs: list[Record]) -> str:
    return ", ".join(str(x["reliable_at"] or "never") for x in runs)


def turns(runner: Runner) -> None:
    """On each seed, the step at which a chat model first ends its turns reliably."""
    chats = [x for x in _WITH_ADDED if x.is_chat]

    def row(setting: Setting) -> list[object]:
        by_title, results = study.results(runner, setting)
        return [_reliable_at(results[arms[0]]) for arms in by_title.values()]

    _by_setting(study.titles(chats[0]), row, chats)


def starts(runner: Runner) -> None:
    """The new text's loss itself, since each start has its own at first, and the forgetting."""
    arms = {"`lean`": LEAN, _IN_HALF: protocol.LEAN_IN_HALF} | study.UNTUNED

    def row(setting: Setting) -> list[object]:
        results = study.reported(runner, setting, list(arms.values()))
        before = values(results[LEAN], "before").mean()
        changes = points(results, list(results)).mean(0)
        return [f"{before:.3f}", *(f"{before + x:.3f}, {_figures(y)}" for x, y in changes)]

    _by_setting(["Before training", *arms], row, _WITH_ADDED)


def epsilon(runner: Runner) -> None:
    """`lean`'s lead on the tuning seed over AdamW at β1 = 0.9, for each ε that was tried."""

    def row(setting: Setting) -> list[object]:
        tried = search.adamw_trials(study.on_tuning_seed(runner, setting), "adamw")
        found = {x.options: _figures(lead) for x, lead in tried.items()}
        return [found.get(protocol.adamw(eps=eps).options, "") for eps in search.EPSILONS]

    _by_setting([f"ε = {x:g}" for x in search.EPSILONS], row)


def setting(runner: Runner, name: str) -> None:
    chosen = protocol.SETTINGS[name]
    if not runner.stored:  # In this order each seed's batches are prepared once.
        study.results(runner, chosen)

    def row(name: str) -> list[object]:
        arm = protocol.LEAN_IN_HALF if name == _IN_HALF else study.curve(runner, chosen, name)[0]
        runs, options = study.reported(runner, chosen, [arm])[arm], dict(arm.options)
        told = [f"× {arm.factor:.3g}"] * (arm != FROZEN)
        told += [f"β1 {options['b1']:g}, ε {options['eps']:g}"] if options else []
        cells = [", ".join(told), *(with_interval(values(runs, x)) for x in ("loss", "forgetting"))]
        if chosen.added:
            cells += [with_interval(values(runs, "added") - values(runs, "added_before"))]
        if chosen.is_chat:
            cells += [", ".join(f"{values(runs, x).mean():.0%}" for x in ("ends", "ends_early"))]
        return [*cells, f"{values(runs, 'log_odds').max():.2f}", f"{runs[0]['state']:,}"]

    header = [title(chosen), "Options", "Loss", "Forgetting"]
    header += ["Loss on added tokens"] * bool(chosen.added)
    header += ["Stops at an end, and before it"] * chosen.is_chat
    header += ["Largest change of log-odds", "State, bytes"]
    names = study.titles(chosen) + [_IN_HALF] * bool(chosen.added)
    print_rows(header, ((x, functools.partial(row, x)) for x in names))
