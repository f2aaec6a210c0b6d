"""Which runs the study makes. Each function returns the same lines however often it is called."""

import functools
import math
from collections.abc import Callable

from benchmarks.study import runs
from benchmarks.study.runs import Line

HEADS = ("adamw", "hilbert", "rownorm", "muon")
TUNING_SEED, REPORT_SEEDS = 0, (1, 2, 3)
BUDGET = 6  # Tuning runs for each head in each setting.
FIRST_RATES = {"adamw": 0.01, "hilbert": 0.2, "rownorm": 0.04, "muon": 0.02}
# Tried in turn at the best rate. `hilbert` must win with its defaults, so it has rates only.
OTHER_OPTIONS: dict[str, list[Line]] = {
    "adamw": [{"adamw.beta2": 0.95}, {"adamw.weight_decay": 0.0}],
    "hilbert": [],
    "rownorm": [{"rownorm.beta": 0.9}, {"rownorm.weight_decay": 0.1}],
    "muon": [{"muon.beta": 0.9}, {"muon.weight_decay": 0.0}],
}


def _search(loss: Callable[[float], float], first: float, budget: int) -> float:
    """Doubles or halves until the best rate is inside the grid, then bisects beside it."""
    losses = {rate: loss(rate) for rate in (first / 2, first, first * 2)}
    while True:
        grid = sorted(losses)
        i = grid.index(min(grid, key=losses.__getitem__))
        if i in (0, len(grid) - 1):
            rate = grid[i] * (2 if i else 0.5)
        elif len(losses) < budget:
            neighbour = min(grid[i - 1], grid[i + 1], key=losses.__getitem__)
            rate = float(f"{math.sqrt(grid[i] * neighbour):.3g}")
            if rate in losses:
                return grid[i]
        else:
            return grid[i]
        losses[rate] = loss(rate)


class Study:
    """With `train` off, a missing run raises LookupError."""

    def __init__(self, *, train: bool) -> None:
        self.run = functools.partial(runs.run, train=train)

    def tune_rate(
        self,
        experiment: str,
        setting: str,
        options: Line,
        key: str,
        first: float,
        budget: int = 3,
        variant: str = "",
    ) -> Line:
        def loss(rate: float) -> float:
            trial = options | {key: rate}
            return self.run(experiment, setting, "tune", TUNING_SEED, trial, variant)["val_loss"]

        return options | {key: _search(loss, first, budget)}

    def body(self, setting: str) -> Line:
        """Muon's rate and then the embedding's, under an AdamW head."""
        options: Line = {
            "head": "adamw",
            "adamw.learning_rate": FIRST_RATES["adamw"],
            "embedding.learning_rate": 0.02,
        }
        options = self.tune_rate("body", setting, options, "body.learning_rate", 0.02)
        options = self.tune_rate("body", setting, options, "embedding.learning_rate", 0.02)
        return {key: options[key] for key in ("body.learning_rate", "embedding.learning_rate")}

    def tuned(self, setting: str, head: str) -> Line:
        others = OTHER_OPTIONS[head]
        start, key = self.body(setting) | {"head": head}, f"{head}.learning_rate"
        best = self.tune_rate("main", setting, start, key, FIRST_RATES[head], BUDGET - len(others))
        for other in others:
            best = min(
                (best, best | other),
                key=lambda trial: self.run("main", setting, "tune", TUNING_SEED, trial)["val_loss"],
            )
        return best

    def report(self, experiment: str, setting: str, options: Line, variant: str = "") -> list[Line]:
        return [self.run(experiment, setting, "report", s, options, variant) for s in REPORT_SEEDS]

    def main(self, setting: str, head: str) -> list[Line]:
        return self.report("main", setting, self.tuned(setting, head))
