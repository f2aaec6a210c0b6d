"""The study's figure: the new text's loss against forgetting, for each optimizer."""

import contextlib
import textwrap

from matplotlib.figure import Figure

from benchmarks.harness import FIGURES
from studies.fine_tuning import protocol, study, tables
from studies.runner import MissingRunError, Runner

_STYLES = {
    "`lean`": ("#0072B2", "o"),
    "`paced`": ("#56B4E9", "v"),
    "Default AdamW": ("#E69F00", "s"),
    "Tuned AdamW": ("#D55E00", "s-"),
    "Tuned AdamW, rounded stochastically": ("#009E73", "D-"),
    "Adafactor": ("#CC79A7", "^-"),
    "Frozen head": ("#000000", "x"),
}
_COLUMNS = 4


def draw(runner: Runner) -> None:
    found, handles = {}, {}
    for setting in protocol.SETTINGS.values():
        with contextlib.suppress(MissingRunError):
            found[tables.title(setting)] = study.results(runner, setting)
    columns = min(len(found), _COLUMNS)
    rows = -(-len(found) // columns)
    figure = Figure(figsize=(12, 2.7 * rows + 1), layout="constrained")
    for place, (title, (by_title, results)) in enumerate(found.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.set_title(textwrap.fill(title, 36), size=9)
        for name in (x for x in _STYLES if x in by_title):
            arms, (color, style) = sorted(by_title[name]), _STYLES[name]
            loss, forgetting = tables.points(results, arms).mean(axis=0).T
            (line,) = axes.plot(forgetting, loss, style, color=color, ms=4, lw=1)
            handles[name.replace("`", "")] = line
    figure.supxlabel("Forgetting, nats", size=10)
    figure.supylabel("Change of the loss on the new text, nats", size=10)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(FIGURES / "fine-tuning.png", dpi=100)
