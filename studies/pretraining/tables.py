"""The study's tables. Each row asks for its runs, and so trains those that are missing."""

import functools
import math

from studies.pretraining import protocol
from studies.pretraining.study import Study
from studies.report import paired, print_rows, values

_COLUMNS = ["Options", "Loss", "Against {}", "On rare tokens"]
_COLUMNS += ["Largest update diameter", "Largest Hilbert RMS"]


def _arms(study: Study, name: str, arms: dict[str, protocol.Arm], base: str, title: str) -> None:
    def row(arm: str) -> list[object]:
        against, runs = study.report(name, base), study.report(name, arm)
        return [
            ", ".join(f"{key} {x:g}" for key, x in study.options(name, arm).items()),
            f"{values(runs, 'loss').mean():.3f}",
            paired(runs, against),
            paired(runs, against, "rare_loss"),
            values(runs, "diameter").mean(),
            values(runs, "hilbert_rms").mean(),
        ]

    header = [title, *(column.format(protocol.ARMS[base].title) for column in _COLUMNS)]
    print_rows(header, ((arm.title, lambda key=key: row(key)) for key, arm in arms.items()))


def setting(study: Study, name: str) -> None:
    arms = {arm: protocol.ARMS[arm] for arm in study.settings[name].arms}
    _arms(study, name, arms, "adamw", study.settings[name].title)


def ablations(study: Study) -> None:
    _arms(study, "code", protocol.ABLATIONS, "hilbert", "`hilbert`, changed")


def precision(study: Study) -> None:
    _arms(study, "wide", protocol.EMULATED, "paced", "Wide, emulated")


def summary(study: Study) -> None:
    def row(name: str) -> list[object]:
        arms = protocol.MAIN_BY_BATCH if name in protocol.BATCH_SIZES else protocol.MAIN
        adamw, lean, paced = (study.report(name, arm) for arm in arms)
        return [paired(lean, adamw), paired(paced, adamw), paired(lean, paced)]

    header = ["Setting", "`lean`, less tuned AdamW", "`paced`, less tuned AdamW"]
    names = [name for name in protocol.SETTINGS if name != "large" or study.runner.shards]
    rows = (
        (study.settings[x].title, functools.partial(row, x))
        for x in [*names, *protocol.BATCH_SIZES]
    )
    print_rows([*header, "`lean`, less `paced`"], rows)


def rates(study: Study) -> None:
    factors = (0.5, 1, 2)

    def row(name: str, arm: str) -> list[object]:
        runs = [study.at_rate(name, arm, factor) for factor in factors]
        return [f"{x['loss']:.3f}" for x in runs]

    titles = {"adamw": "AdamW", "paced-tuned": "`paced`", "chain": "the README's chain"}
    print_rows(
        ["Loss on the tuning text", *(f"{factor} × AdamW's" for factor in factors)],
        (
            (f"{study.settings[name].title}, {title}", functools.partial(row, name, arm))
            for name in ("code", "wide")
            for arm, title in titles.items()
            if (name, arm) != ("wide", "chain")
        ),
    )


def failures(study: Study) -> None:
    def cell(arm: str, failure: str) -> str:
        runs = study.stressed(arm, failure)
        loss, spike = (values(runs, key).mean() for key in ("loss", "spike"))
        return f"{loss:.3f}, {spike:.2f}" if math.isfinite(loss) else "diverged"

    def row(failure: str) -> list[object]:
        return [cell(arm, failure) for arm in protocol.STRESSED]

    print_rows(
        ["Final loss and worst spike", *(protocol.ARMS[arm].title for arm in protocol.STRESSED)],
        ((text, functools.partial(row, key)) for key, text in protocol.FAILURES.items()),
    )


def reproduced(study: Study) -> None:
    """A change to our rules leaves the rivals' records in use. This checks that they still hold."""

    def row(name: str, arm: str) -> list[object]:
        return [f"{x['loss']:.4f}" for x in study.repeated(name, arm)]

    runs = [("code", arm) for arm in ("adamw", "soap", "muon")]
    runs += [(x, "adamw") for x in protocol.SETTINGS if x not in ("code", "large")]
    runs += [(x, "retuned") for x in protocol.BATCH_SIZES if x != "batch-256k"]
    rows = ((", ".join(run), functools.partial(row, *run)) for run in runs)
    print_rows(["Loss of one run", "Recorded", "Made again"], rows)


def refit(study: Study) -> None:
    def row() -> list[object]:
        run = study.refitted("adamw")
        return [f"{run['loss']:.3f}", f"{run['refit_loss']:.3f}", run["pull"]]

    print_rows(
        ["Body trained under", "Loss", "With the head refitted", "Pull"],
        [(protocol.ARMS["adamw"].title, row)],
    )
