"""`hilbert-head inspect`: its flags, and its report as text, JSON or a figure."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import tyro
from matplotlib.figure import Figure
from tokenizers import Tokenizer

from hilbert_head import Pair
from hilbert_head.cli import hub
from hilbert_head.cli.audit import sources
from hilbert_head.cli.audit.sweep import Sweep, sweep
from hilbert_head.cli.files import InputError, printable

Report = dict[str, Any]


def _token(index: Any, tokenizer: Tokenizer | None) -> Report:
    index = int(index)
    text = tokenizer.id_to_token(index) if tokenizer else None
    if tokenizer and text is not None:
        decoded = tokenizer.decode([index], skip_special_tokens=False)
        text = text if "\ufffd" in decoded or not decoded else decoded  # Part of a character.
    return {"id": index, "text": text}


def _report(
    head: sources.StoredHead, found: Sweep, near: float, top: int, *, moved: bool
) -> Report:
    def pair(pair: Pair) -> Report | None:
        tokens = [_token(index, head.tokenizer) for index in pair[1:]]
        return {"distance": float(pair.distance), "tokens": tokens} if len(head.rows) > 1 else None

    def listed(indices: np.ndarray, distances: np.ndarray) -> list[Report]:
        return [_token(i, head.tokenizer) | {"distance": float(distances[i])} for i in indices]

    threshold = _threshold(found, near)
    twins = np.argsort(found.nearest, kind="stable")[: np.sum(found.nearest <= threshold)]
    report = {
        "tensor": head.tensor,
        "vocab_size": len(head.rows),
        "padding": head.padding,
        "width": head.rows.shape[1],
        "vocab_axis": head.vocab_axis,
        "tied": head.tied,
        "diameter": float(found.farthest.distance),
        "farthest": pair(found.farthest),
        "closest": pair(found.closest),
        "common_row_share": found.common_share,
        "near_duplicates": {
            "within": threshold,
            "count": len(twins),
            "tokens": listed(twins, found.nearest),
        },
    }
    if moved:
        report["moved_most"] = listed(np.argsort(-found.radii, kind="stable")[:top], found.radii)
    return report


def _threshold(found: Sweep, near: float) -> float:
    # Where most rows are equal the median is 0, and the sweep cannot resolve distances that small.
    resolved = 2e-3 * float(found.radii.max()) or 1e-9
    return max(near * float(np.median(found.radii)), resolved)


def _text(report: Report, top: int) -> str:
    def name(token: Report) -> str:
        return f"{token['id']}" + ("" if token["text"] is None else f" {token['text']!r}")

    twins, moved = report["near_duplicates"], report.get("moved_most")
    lines = {
        "Difference" if moved else "Source": " minus ".join(report["sources"][::-1]),
        "Head": f"{report['tensor']}, {report['vocab_size']} tokens (axis {report['vocab_axis']}) "
        f"× {report['width']}"
        + (", tied to the input embedding" if report["tied"] else "")
        + (f", without {report['padding']} rows of padding" if report["padding"] else ""),
        "Diameter": f"{report['diameter']:.6g}",
    }
    for key in filter(report.get, ("farthest", "closest")):
        pair = " and ".join(map(name, report[key]["tokens"]))
        lines[key.title()] = f"{report[key]['distance']:.6g} between {pair}"
    share = report["common_row_share"]
    lines["Common row"] = f"{share:.1%} of the squared norm, which softmax ignores"
    lines["Near-duplicates"] = f"{twins['count']} rows within {twins['within']:.3g} of another"
    if shown := [*map(name, twins["tokens"][:top]), *["..."] * (twins["count"] > top)]:
        lines["Near-duplicates"] += f": {', '.join(shown)}"
    if moved:
        lines["Moved most"] = ", ".join(f"{name(x)} ({x['distance']:.3g})" for x in moved)
    return "\n".join(f"{title:17}{printable(line)}" for title, line in lines.items())


def _plot(found: Sweep, report: Report, path: Path) -> None:
    fig = Figure(figsize=(10, 4), layout="constrained")
    left, right = fig.subplots(1, 2)
    within = report["near_duplicates"]["within"]
    twins = found.nearest <= within
    groups = {"other rows": (~twins, "#0072B2"), "near-duplicates": (twins, "#D55E00")}
    for label, (chosen, color) in groups.items():
        points = np.flatnonzero(chosen), found.radii[chosen]
        left.plot(*points, ".", ms=2, color=color, label=label, rasterized=True)
    left.set(xlabel="Token id", ylabel="Distance from the mean row")
    left.legend(markerscale=4)
    nearest = found.nearest[np.isfinite(found.nearest)]
    right.hist(nearest, bins=80, log=len(twins) > 1, color="#0072B2")
    right.axvline(within, color="#D55E00")
    right.set(xlabel="Distance to the nearest row", ylabel="Tokens")
    title = printable(f"{report['tensor']}: diameter {report['diameter']:.6g}")
    fig.suptitle(title, parse_math=False)
    try:
        fig.savefig(path, dpi=100)
    except ValueError as error:
        raise InputError(f"Cannot draw {path}: {error}.") from error


def _inspect(
    source: str,
    later: str | None = None,
    /,
    tensor: str | None = None,
    vocab_axis: Literal[0, 1, -1, -2] | None = None,
    as_json: Annotated[bool, tyro.conf.arg(name="json")] = False,
    plot: Path | None = None,
    near: float = 0.1,
    top: int = 8,
    vocab_size: int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    later_revision: str | None = None,
    later_subfolder: str | None = None,
) -> None:
    """Shows the geometry of a model's head, or of its change between two checkpoints.

    Args:
        source: A Hugging Face id, a safetensors file or folder, a .npy, or an Orbax checkpoint.
        later: A second source. The report is then on this one minus the first.
        tensor: The head's name, where it is not found unaided.
        vocab_axis: The axis that holds the tokens.
        as_json: Print JSON, with every near-duplicate.
        plot: Draw a figure to this file.
        near: Rows are near-duplicates within this share of the median distance from the mean row.
        top: How many tokens to list.
        vocab_size: Rows past this many are padding. By default, the tokenizer's size.
        revision: A branch, tag or commit on the Hub, such as step1000.
        subfolder: Where in the repository or folder the model lies.
        later_revision: The second source's. Without a second source, that is the first again.
        later_subfolder: The same, for its subfolder.
    """
    if top < 1 or not 0 <= near < np.inf:
        raise InputError("Give a --top of at least 1, and a finite --near of at least 0.")
    if plot and not plot.parent.is_dir():
        raise InputError(f"The folder of --plot {plot} does not exist. Create it first.")
    homes = [hub.Home(source, revision, subfolder)]
    if later or later_revision or later_subfolder:
        second = later or source, later_revision or revision, later_subfolder or subfolder
        homes.append(hub.Home(*second))
    heads = [sources.load(home, tensor, vocab_axis, vocab_size) for home in homes]
    head = sources.difference(*heads) if len(heads) > 1 else heads[0]
    del heads
    found = sweep(head.rows.astype(np.float32, copy=False))
    report = {"sources": list(map(str, homes))}
    report |= _report(head, found, near, top, moved=len(homes) > 1)
    text = json.dumps(report) if as_json else _text(report, top)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if plot:
        _plot(found, report, plot)


def inspect(args: list[str]) -> None:
    tyro.cli(
        _inspect, prog="hilbert-head inspect", args=args, config=(tyro.conf.FlagCreatePairsOff,)
    )
