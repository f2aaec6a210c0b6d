"""Which runs the study makes. Each function returns the same lines however often it is called."""

import functools
import math
from collections.abc import Callable

from benchmarks.study import runs
from benchmarks.study.runs import Line

HEADS = ("adamw", "hilbert", "rownorm", "muon")
TUNING_SEED, REPORT_SEEDS = 0, (1, 2, 3)
BUDGET = 6  # Tuning runs for each head in each setting.
# Where a search starts at width 64. It falls as 1 / width.
FIRST_RATES = {"adamw": 0.04, "hilbert": 0.4, "rownorm": 0.04, "muon": 0.02}
SHIFTS = (0.0, 0.1, 0.3, 0.6)
STAGES = ("momentum", "newton_schulz", "row_rms", "diameter", "centring")
FACTORS = (0.1, 0.32, 1, 3.2, 10)
WIDTHS = {32: "code-narrow", 64: "code", 128: "code-wide"}
RIVALS = HEADS[:2]
BETA1S = (0.8, 0.7, 0.5, 0.3, 0.0)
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
            "adamw.learning_rate": 0.01,
            "embedding.learning_rate": 0.02,
        }
        options = self.tune_rate("body", setting, options, "body.learning_rate", 0.02)
        options = self.tune_rate("body", setting, options, "embedding.learning_rate", 0.02)
        return {key: options[key] for key in ("body.learning_rate", "embedding.learning_rate")}

    def tuned(self, setting: str, head: str) -> Line:
        start = self.body(setting) | {"head": head}
        return self._tune_head("main", setting, start, OTHER_OPTIONS[head], BUDGET)

    def tuned_beta1(self, setting: str) -> Line:
        """AdamW with β1 tuned, and then its rate again, since hilbert's recipe was tuned too."""
        start, key = self.tuned(setting, "adamw"), "adamw.learning_rate"
        best = min(
            (start | {"adamw.beta1": beta1} for beta1 in BETA1S),
            key=lambda trial: self.run("beta1", setting, "tune", TUNING_SEED, trial)["val_loss"],
        )
        return self.tune_rate("beta1", setting, best, key, best[key], budget=4)

    def _tune_head(
        self, experiment: str, setting: str, start: Line, others: list[Line], budget: int
    ) -> Line:
        first = FIRST_RATES[start["head"]] * 64 / runs.SETTINGS[setting]["model.width"]
        if setting == "code-long":  # Longer runs want lower rates.
            first /= 2
        key = f"{start['head']}.learning_rate"
        best = self.tune_rate(experiment, setting, start, key, first, budget - len(others))
        for other in others:
            trials = (best, best | other)
            losses = [self.run(experiment, setting, "tune", TUNING_SEED, t) for t in trials]
            best = trials[losses[1]["val_loss"] < losses[0]["val_loss"]]
        return best

    def report(self, experiment: str, setting: str, options: Line, variant: str = "") -> list[Line]:
        return [self.run(experiment, setting, "report", s, options, variant) for s in REPORT_SEEDS]

    def main(self, setting: str, head: str) -> list[Line]:
        return self.report("main", setting, self.tuned(setting, head))

    def beta1(self, setting: str) -> list[Line]:
        return self.report("main", setting, self.tuned_beta1(setting))

    def long(self, head: str, *, beta1: bool = False) -> list[Line]:
        """Three times the steps. The rate is tuned again, and so is AdamW's decay."""
        start = self.tuned("code", head)
        others = [{"adamw.weight_decay": 0.1 - start.get("adamw.weight_decay", 0.1)}]
        best = self._tune_head("long", "code-long", start, others * (head == "adamw"), 4)
        if beta1:
            best |= {"adamw.beta1": self.tuned_beta1("code")["adamw.beta1"]}
        return self.report("long", "code-long", best)

    def separation(self, max_shift: float, *, random: bool = False) -> list[Line]:
        options = self.tuned("code", "hilbert") | {"hilbert.max_shift": max_shift}
        return self.report("separation", "code", options, "random_shift" * random)

    def without(self, stage: str) -> list[Line]:
        options, key = self.tuned("code", "hilbert"), "hilbert.learning_rate"
        if stage != "centring":  # Centring does not change the size of a step.
            variant = f"no_{stage}"
            options = self.tune_rate("stages", "code", options, key, options[key], variant=variant)
        return self.report("stages", "code", options, f"no_{stage}")

    def rates(self, head: str) -> list[Line]:
        """A hundredfold range around the best rate, on the tuning seed."""
        best, key = self.tuned("code", head), f"{head}.learning_rate"
        trials = (best | {key: float(f"{best[key] * factor:.3g}")} for factor in FACTORS)
        return [self.run("rates", "code", "tune", TUNING_SEED, trial) for trial in trials]

    def corrupt(self, head: str) -> list[Line]:
        return self.report("corrupt", "code", self.tuned("code", head), "corrupt")

    def best_rate(self, width: int, head: str) -> float:
        """The vertex of a parabola in log rate, through the best rate, its half and its double."""
        setting, key = WIDTHS[width], f"{head}.learning_rate"
        start = self.body("code") | {"head": head}
        best = self._tune_head("width", setting, start, [], 3)
        low, middle, high = (
            self.run("width", setting, "tune", TUNING_SEED, best | {key: best[key] * f})["val_loss"]
            for f in (0.5, 1, 2)
        )
        return best[key] * 2 ** ((low - high) / (2 * (low - 2 * middle + high)))
