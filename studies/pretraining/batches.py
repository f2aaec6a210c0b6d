"""The large-batch test's tables and figure."""

import functools
from collections.abc import Callable

from matplotlib.figure import Figure

from benchmarks.harness import FIGURES
from studies.pretraining import protocol
from studies.pretraining.study import Study
from studies.report import interval, paired, print_rows, signed, values
from studies.runner import MissingRunError

_BASE = "retuned"
_STYLES = {
    "retuned": ("#D55E00", "s-"),
    "standard": ("#E69F00", "s--"),
    "lean-as-retuned": ("#0072B2", "o-"),
    "as-retuned": ("#56B4E9", "v-"),
    "as-standard": ("#56B4E9", "v--"),
    "sinkhorn": ("#CC79A7", "^-"),
}


def _loss(study: Study, name: str, arm: str) -> str:
    runs = study.report(name, arm)
    if arm == _BASE:
        return f"{values(runs, 'loss').mean():.3f}"
    return paired(runs, study.report(name, _BASE))


def _diameter(study: Study, name: str, arm: str) -> float:
    return values(study.report(name, arm), "diameter").mean()


def _options(study: Study, name: str, arm: str) -> str:
    found = study.options(name, arm)
    return f"{found['rate']:g}" + (f", β1 {found['b1']:g}" if arm == _BASE else "")


def by_batch(study: Study) -> None:
    cells = {
        "Loss, or its excess over the first row's": _loss,
        "Largest update diameter": _diameter,
        "Learning rate": _options,
    }
    for title, cell in cells.items():

        def row(arm: str, cell: Callable[..., object] = cell) -> list[object]:
            sizes = protocol.BATCH_SIZES.items()
            return [cell(study, name, arm) if arm in x.arms else "" for name, x in sizes]

        print_rows(
            [title, *(setting.title for setting in protocol.BATCH_SIZES.values())],
            ((arm.title, functools.partial(row, key)) for key, arm in protocol.BY_BATCH.items()),
        )


def long_run(study: Study) -> None:
    def row(arm: str) -> list[object]:
        runs = study.prolonged(arm)
        return [
            f"{values(runs, 'loss').mean():.3f}",
            paired(runs, study.prolonged(_BASE)),
            signed(f"{values(runs, 'unused').mean():.1f}"),
        ]

    header = ["Loss", "Against the first row", "Log-probability of unused tokens"]
    print_rows(
        [protocol.LONG_RUN["batch-long"].title, *header],
        ((arm.title, functools.partial(row, key)) for key, arm in protocol.BY_BATCH.items()),
    )


def draw(study: Study) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    losses, diameters = figure.subplots(1, 2)
    sizes = protocol.BATCH_SIZES
    for index, (arm, (color, line)) in enumerate(_STYLES.items()):
        names = [name for name, setting in sizes.items() if arm in setting.arms]
        places = range(len(names))
        try:
            runs = [(study.report(name, arm), study.report(name, _BASE)) for name in names]
        except MissingRunError:
            print(f"\nNo figure: some runs of {protocol.BY_BATCH[arm].title} are missing.")
            return
        gaps = [values(ours, "loss") - values(base, "loss") for ours, base in runs]
        means, errors = zip(*map(interval, gaps), strict=True)
        beside = [x + 0.03 * (index - len(_STYLES) / 2) for x in places]  # No bar hides another.
        losses.errorbar(beside, means, errors, color=color, fmt=line, ms=4, lw=1)
        label = protocol.BY_BATCH[arm].title.replace("`", "")
        widths = [_diameter(study, name, arm) for name in names]
        diameters.plot(places, widths, line, color=color, ms=4, lw=1, label=label)
    losses.set(ylabel="Loss against tuned AdamW, nats")
    diameters.set(ylabel="Largest update diameter", yscale="log")
    for axes in (losses, diameters):
        axes.set_xticks(range(len(sizes)), [setting.title for setting in sizes.values()])
        axes.set_xlabel("Tokens in a step")
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(FIGURES / "batches.png", dpi=100)
