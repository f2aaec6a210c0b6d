"""The study's figure: the new text's loss against forgetting, as the head's learning rate rises."""

import contextlib

from matplotlib.figure import Figure

from benchmarks.finetune import curves, protocol
from benchmarks.finetune.study import Study
from benchmarks.harness import FIGURES
from benchmarks.study.records import MissingRunError

_STYLES = {
    "frozen": ("#000000", "X"),
    "adamw": ("#D55E00", "s-"),
    "tuned": ("#E69F00", "D--"),
    "released": ("#999999", "v-"),
    "recipe": ("#0072B2", "o-"),
    "carry": ("#56B4E9", ".:"),
    "sinkhorn": ("#CC79A7", "^-"),
}


def draw(study: Study) -> None:
    figure, handles = Figure(figsize=(12, 4.4), layout="constrained"), {}
    for axes, name in zip(figure.subplots(1, 3), protocol.CHOSEN_ON, strict=True):
        for key, (color, line) in _STYLES.items():
            with contextlib.suppress(MissingRunError):
                arm = protocol.ARMS[key]
                points = study.points(name, list(arm.sweep), protocol.TUNING_SEED)
                if key == "tuned":  # Every trial is a dot, and the line joins the best ones.
                    axes.plot(*points.T[::-1], ".", color=color, ms=4)
                    points = points[curves.frontier(points)]
                label = arm.title.replace("`", "")
                (handles[label],) = axes.plot(*points.T[::-1], line, color=color, ms=5, lw=1.2)
        setting = protocol.SETTINGS[name]
        axes.set_title(f"{setting.model.partition('/')[2]} on {setting.text.title()}")
    figure.supxlabel("Forgetting: the rise of the loss on English news, nats", size=10)
    figure.supylabel("Loss on the new text, nats", size=10)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=7, frameon=False)
    figure.savefig(FIGURES / "finetune.png", dpi=100)
