"""The study's tables. Each part asks the protocol for its runs, and so trains missing ones."""

import functools
from collections.abc import Callable

import numpy as np

from benchmarks.harness import table
from benchmarks.study import figures, protocol, runs
from benchmarks.study.protocol import HEADS, RIVALS, Study
from benchmarks.study.runs import Line

_BETA1 = "adamw, β1 tuned"
_COLUMNS = ["Rate", "Loss", "Against {}", "Step diameter", "Hilbert RMS", "Closest / farthest"]


def _values(lines: list[Line], key: str) -> np.ndarray:
    return np.array([line[key] for line in lines])


def _paired(lines: list[Line], base: list[Line], key: str = "val_loss") -> str:
    """The mean and the standard deviation of the seeds' differences."""
    gaps = _values(lines, key) - _values(base, key)
    return f"{gaps.mean():+.4f} ± {gaps.std(ddof=1):.4f}" if gaps.any() else ""


def _compare(title: str, found: dict[str, list[Line]], base: str) -> None:
    def row(name: str, lines: list[Line]) -> list[object]:
        diameters = _values(lines, "step_diameter")
        return [
            name,
            lines[0]["learning_rate"],
            f"{_values(lines, 'val_loss').mean():.4f}",
            _paired(lines, found[base]),
            diameters.mean(),
            _values(lines, "hilbert_rms").mean(),
            f"{(_values(lines, 'closest_pair') / diameters).mean():.2g}",
        ]

    table([title, *(c.format(base) for c in _COLUMNS)], (row(*item) for item in found.items()))


def main(setting: str, study: Study) -> None:
    found = {head: study.main(setting, head) for head in RIVALS} | {_BETA1: study.beta1(setting)}
    found |= {head: study.main(setting, head) for head in HEADS[2:]}
    _compare(setting.title(), found, "adamw")
    print(f"hilbert against {_BETA1}: {_paired(found['hilbert'], found[_BETA1])}")
    keys = [f"loss_{band}" for band in runs.BANDS]
    table(
        [f"{setting.title()}, against adamw", *(f"{band.title()} tokens" for band in runs.BANDS)],
        ([h, *(_paired(found[h], found["adamw"], key) for key in keys)] for h in list(found)[1:]),
    )
    for head in HEADS:
        print(study.tuned(setting, head))
    print(study.tuned_beta1(setting))


def long(study: Study) -> None:
    found = {head: study.long(head) for head in RIVALS} | {_BETA1: study.long("adamw", beta1=True)}
    _compare("Code, 3 × as long", found, "adamw")
    print(f"hilbert against {_BETA1}: {_paired(found['hilbert'], found[_BETA1])}")


def separation(study: Study) -> None:
    found = {"none": study.separation(0.0)}
    for shift in protocol.SHIFTS[1:]:
        found[f"ascent {shift}"] = study.separation(shift)
    for shift in protocol.SHIFTS[1:]:
        found[f"random {shift}"] = study.separation(shift, random=True)
    _compare("Shift", found, "none")


def stages(study: Study) -> None:
    found = {"hilbert": study.main("code", "hilbert")}
    found |= {f"no {stage}": study.without(stage) for stage in protocol.STAGES}
    _compare("Stages", found, "hilbert")


def rates(study: Study) -> None:
    found = {head: _values(study.rates(head), "val_loss") for head in RIVALS}
    table(
        ["Loss at best rate ×", *map(str, protocol.FACTORS)],
        ([head, *(f"{x:.3f}" for x in losses)] for head, losses in found.items()),
    )


def corrupt(study: Study) -> None:
    table(
        ["Head", f"Final loss added by {runs.CORRUPT_BATCHES} batches of random tokens"],
        ([head, _paired(study.corrupt(head), study.main("code", head))] for head in RIVALS),
    )


def width(study: Study) -> None:
    table(
        ["Width", *(f"Best rate of {head}" for head in RIVALS)],
        ([d, *(study.best_rate(d, head) for head in RIVALS)] for d in protocol.WIDTHS),
    )


PARTS: dict[str, Callable[[Study], None]] = {
    "code": functools.partial(main, "code"),
    "prose": functools.partial(main, "prose"),
    "long": long,
    "separation": separation,
    "stages": stages,
    "rates": rates,
    "corrupt": corrupt,
    "width": width,
    "figure": figures.loss_against_diameter,
}
