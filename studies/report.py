"""What the studies' tables share: intervals over seeds, and rows whose runs may be missing."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import scipy.stats

from benchmarks.harness import table
from studies.runner import MissingRunError, Record

Row = Callable[[], list[object]]


def values(runs: list[Record], key: str) -> np.ndarray:
    return np.array([run[key] for run in runs])


def interval(gaps: np.ndarray) -> tuple[float, float]:
    """The mean of the seeds' differences, and half the width of its 95% interval."""
    return gaps.mean(), scipy.stats.t.ppf(0.975, len(gaps) - 1) * scipy.stats.sem(gaps)


def signed(text: str) -> str:
    """The text with true minus signs."""
    return text.replace("-", "−")


def with_interval(gaps: np.ndarray) -> str:
    return signed("{:+.3f} ± {:.3f}".format(*interval(gaps)))


def paired(runs: list[Record], base: list[Record], key: str = "loss") -> str:
    gaps = values(runs, key) - values(base, key)
    if not np.isfinite(gaps).all():
        return "diverged"
    return with_interval(gaps) if gaps.any() else ""


def print_rows(header: list[str], rows: Iterable[tuple[str, Row]]) -> None:
    missing = []

    def found() -> Iterator[list[object]]:
        for title, row in rows:
            try:
                yield [title, *row()]
            except MissingRunError:
                missing.append(title)

    table(header, found())
    if missing:
        print(f"\nNot run: {'; '.join(missing)}.")
