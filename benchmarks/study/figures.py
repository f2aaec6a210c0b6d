"""The study's figure."""

from matplotlib.figure import Figure

from benchmarks.harness import FIGURES
from benchmarks.study import runs
from benchmarks.study.protocol import HEADS, Study
from hilbert_head.train.report import COLORS

_TITLES = {
    "code": "Code: 0.66M parameters, 410k tokens",
    "prose": "Prose: 2.6M parameters, 307k tokens",
}


def _sweep(study: Study, setting: str, head: str) -> list[runs.Line]:
    """For each rate that was tried on the tuned body, the run with the least loss."""
    body, best = study.body(setting), {}
    for line in sorted(runs.lines(), key=lambda line: -line["val_loss"]):
        wanted = {"phase": "tune", "setting": setting, "head": head, "variant": ""}
        if wanted.items() <= line.items() and body.items() <= line["config"].items():
            best[line["learning_rate"]] = line
    return [best[rate] for rate in sorted(best) if "step_diameter" in best[rate]]


def loss_against_diameter(study: Study) -> None:
    fig = Figure(figsize=(9, 3.8), layout="constrained")
    for ax, (setting, title) in zip(fig.subplots(1, 2), _TITLES.items(), strict=True):
        for head in HEADS:
            lines = _sweep(study, setting, head)
            points = ([line[key] for line in lines] for key in ("step_diameter", "val_loss"))
            ax.plot(*points, "o-", ms=4, label=head, color=COLORS[head])
        least = ax.dataLim.ymin
        ax.set(title=title, xscale="log", xlabel="Diameter of the last step")
        ax.set_ylim(least - 0.01, least + 0.3)
        ax.grid(alpha=0.3)
    fig.axes[0].set_ylabel("Validation loss, nats")
    fig.axes[1].legend(title="One point a rate")
    fig.savefig(FIGURES / "study.png", dpi=100)
