"""The study's figure: loss against the largest update diameter."""

import contextlib

from matplotlib.figure import Figure

from benchmarks.harness import FIGURES
from studies.pretraining import protocol
from studies.pretraining.study import Study
from studies.report import interval, values
from studies.runner import MissingRunError

_STYLES = {
    "adamw": ("#D55E00", "s"),
    "usual": ("#E69F00", "s"),
    "limited": ("#009E73", "D"),
    "soap": ("#CC79A7", "^"),
    "lean": ("#0072B2", "o"),
    "paced": ("#56B4E9", "v"),
    "paced-tuned": ("#000000", "v"),
}


def draw(study: Study) -> None:
    points: dict[str, dict[str, tuple[float, float, float]]] = {}
    for name, setting in protocol.SETTINGS.items():
        for arm in (arm for arm in _STYLES if arm in setting.arms and name != "large"):
            with contextlib.suppress(MissingRunError):
                runs, base = study.report(name, arm), study.report(name, "adamw")
                gap = interval(values(runs, "loss") - values(base, "loss"))
                width = (values(runs, "diameter") / values(base, "diameter")).mean()
                points.setdefault(setting.title, {})[arm] = width, *gap
    rows = -(-len(points) // 4)
    fig = Figure(figsize=(11, 2.4 * rows + 1), layout="constrained")
    axes, handles = fig.subplots(rows, min(len(points), 4), sharex=True, squeeze=False).ravel(), {}
    for ax, (title, arms) in zip(axes, points.items(), strict=False):
        ax.axhline(0, color="silver", zorder=0)
        for arm, (x, y, error) in arms.items():
            color, marker = _STYLES[arm]
            label = protocol.ARMS[arm].title.replace("`", "")
            handles[label] = ax.errorbar(x, y, error, color=color, marker=marker, ms=5, lw=1, ls="")
        ax.set(title=title, xscale="log")
        ax.set_xticks([1 / 8, 1 / 4, 1 / 2, 1, 2, 4], ["1/8", "1/4", "1/2", "1", "2", "4"])
        ax.minorticks_off()
        ax.tick_params(labelbottom=True)
    for ax in axes[len(points) :]:
        ax.remove()
    fig.supxlabel("Largest update diameter of the run, as a share of tuned AdamW's", size=10)
    fig.supylabel("Loss against tuned AdamW, nats", size=10)
    fig.legend(
        handles.values(), handles, loc="outside upper center", ncols=4, frameon=False, fontsize=9
    )
    fig.savefig(FIGURES / "study.png", dpi=100)
