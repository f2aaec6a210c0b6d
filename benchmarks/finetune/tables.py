"""The study's tables. Each row asks for its runs, and so trains those that are missing."""

import functools

import numpy as np

from benchmarks.finetune import curves, protocol
from benchmarks.finetune.protocol import REPORT_SEEDS, TUNING_SEED, Run
from benchmarks.finetune.study import Study
from benchmarks.study.records import MissingRunError
from benchmarks.study.report import interval, print_rows, signed, values, with_interval


def _label(run: Run) -> str:
    return ", ".join([*(f"{key} {x:g}" for key, x in run.options), f"× {run.factor:g}"])


def _leads(study: Study, name: str, run: Run, seeds: tuple[int, ...]) -> np.ndarray:
    pairs = ((study.points(name, [run], x)[0], study.curve(name, "tuned", x)) for x in seeds)
    return np.array([curves.lead(point, rivals) for point, rivals in pairs])


def setting(study: Study, name: str) -> None:
    """The means over the report seeds."""

    def row(arm: str, run: Run) -> list[object]:
        found = [study.run(name, run._replace(seed=seed)) for seed in REPORT_SEEDS]
        rival = arm in ("frozen", "adamw", "tuned")
        return [
            _label(run),
            *(f"{values(found, key).mean():.3f}" for key in ("loss", "forgetting", "absent")),
            "" if rival else with_interval(_leads(study, name, run, REPORT_SEEDS)),
            *(values(found, key).mean() for key in ("diameter", "log_odds")),
            f"{found[0]['state']:.3f}",
        ]

    arms: dict[Run, str] = {}  # A run that two arms share is listed under the first.
    try:
        for arm in protocol.arms_of(name):
            arms |= {run: arm for run in study.chosen(name, arm) if run not in arms}
    except MissingRunError:
        print(f"\nNot run: the tuning of {name}.")
        return
    arms |= dict.fromkeys(protocol.FOLLOW_UPS.get(name, ()), "recipe")
    header = [name, "Options", "Loss", "Forgetting", "On absent tokens", "Lead over tuned AdamW"]
    header += ["Largest update diameter", "Largest change of log-odds", "State, of AdamW's"]
    rows = [(protocol.ARMS[x].title, functools.partial(row, x, run)) for run, x in arms.items()]
    print_rows(header, rows)


def summary(study: Study) -> None:
    """The recipe against default AdamW at the recipe's loss, and against tuned AdamW's frontier."""

    def row(name: str) -> list[object]:
        def at_our_loss(seed: int) -> list[float]:
            (loss, ours), rivals = (
                study.points(name, [recipe], seed)[0],
                study.curve(name, "adamw", seed),
            )
            return [
                ours,
                curves.forgetting_at(loss, rivals),
                rivals[0, 1],
                loss < min(rivals[:, 0]),
            ]

        (recipe,) = study.chosen(name, "recipe")
        ours, adamw, frozen, beyond = np.transpose([at_our_loss(seed) for seed in REPORT_SEEDS])
        change, error = interval(ours / adamw - 1)
        return [
            *(f"{x.mean():.3f}" for x in (frozen, adamw, ours)),
            signed(f"{change:+.0%} ± {error:.0%}"),
            int(beyond.sum()),
            with_interval(_leads(study, name, recipe, REPORT_SEEDS)),
        ]

    header = ["Forgetting", "Frozen head", "Default AdamW, at the recipe's loss", "The recipe"]
    header += ["Change", "Seeds on which AdamW never reached that loss", "Lead over tuned AdamW"]
    print_rows(header, ((name, functools.partial(row, name)) for name in protocol.SETTINGS))


def _on_the_tuning_seed(study: Study, title: str, runs: dict[str, Run]) -> None:
    def cell(name: str, run: Run) -> str:
        loss, forgetting = study.points(name, [run], TUNING_SEED)[0]
        (lead,) = _leads(study, name, run, (TUNING_SEED,))
        return signed(f"{loss:.3f}, {forgetting:.3f}, {lead:+.3f}")

    def row(run: Run) -> list[object]:
        return [cell(name, run) for name in protocol.CHOSEN_ON]

    print_rows(
        [f"{title}: loss, forgetting and lead over tuned AdamW", *protocol.CHOSEN_ON],
        ((label, functools.partial(row, run)) for label, run in runs.items()),
    )


def candidates(study: Study) -> None:
    _on_the_tuning_seed(study, "Candidates", {_label(run): run for run in protocol.CANDIDATES})


def variants(study: Study) -> None:
    sweeps = protocol.VARIANTS.items()
    runs = {f"{title}, × {run.factor:g}": run for title, sweep in sweeps for run in sweep}
    _on_the_tuning_seed(study, "Changes to the recipe", runs)
