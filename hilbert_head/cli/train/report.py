"""The table and the figure of a comparison."""

import io

from matplotlib.figure import Figure

from hilbert_head.cli.train.config import Config
from hilbert_head.cli.train.run_folder import Record

COLORS = {
    "paced": "#0072B2",
    "lean": "#000000",
    "hilbert": "#E69F00",
    "rownorm": "#009E73",
    "sinkhorn": "#56B4E9",
    "adamw": "#D55E00",
    "muon": "#CC79A7",
}
_COLUMNS = {
    "val_loss": "Validation loss",
    "step_diameter": "Update diameter",
    "closest_pair": "Closest pair",
    "hilbert_rms": "Hilbert RMS",
}


def table(config: Config, runs: dict[str, list[Record]]) -> str:
    """Markdown, with each run's last record."""
    lines = [["Head", "Peak learning rate", *_COLUMNS.values()]]
    for head, records in runs.items():
        loss, *geometry = (records[-1][key] for key in _COLUMNS)
        rate = getattr(config, head).learning_rate
        lines.append([head, f"{rate:g}", f"{loss:.4f}", *(f"{x:.3g}" for x in geometry)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def figure(runs: dict[str, list[Record]]) -> bytes:
    fig = Figure(figsize=(9, 6), layout="constrained")
    for ax, (key, title) in zip(fig.subplots(2, 2).flat, _COLUMNS.items(), strict=True):
        for head, records in runs.items():
            points = [r["step"] for r in records], [r[key] for r in records]
            ax.plot(*points, ".-", label=head, color=COLORS[head])
        ax.set(title=title, xlabel="Step")
        if key != "val_loss" and any(r[key] > 0 for records in runs.values() for r in records):
            ax.set_yscale("log")
        ax.grid(alpha=0.3)
    fig.axes[0].set_ylabel("Nats a token")
    fig.axes[0].legend(title="Head")
    fig.savefig(png := io.BytesIO(), format="png", dpi=100)
    return png.getvalue()
