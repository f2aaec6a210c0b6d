"""`lean` beside the other studies' rivals, on their report seeds, and what its parts buy."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from hilbert_head._optimizers import lean
from hilbert_head._pieces import directions
from studies import report
from studies.fine_tuning import curves, protocol, study, tables
from studies.fine_tuning.protocol import ADAMW, FROZEN, LEAN, Arm, Setting
from studies.pretraining.study import Study
from studies.runner import Record, Runner

_FILE = "lean"
FINE_TUNING = (
    *("added-tokens", "head-chinese", "lora-german", "head-70m-finnish"),
    *("head-gpt2-german", "head-smol-finnish", "lora-gpt2-finnish"),
)
_PRETRAINING = "batch-1k", "batch-4k", "batch-16k", "batch-64k", "code", "tied", "prose", "long"
# Each change, and the settings on which it is tried.
_ABLATIONS: dict[str, tuple[Any, str, Any, tuple[str, ...]]] = {
    "No boost": (lean, "_BOOST", 0, ("added-tokens",)),
    "A boost from a one-way share of 0.5": (lean, "_ONE_WAY", 0.5, ("added-tokens", "code")),
    "No momentum": (lean, "_BETA", 0, ("batch-16k",)),
    "No column gains": (directions, "column_gains", jnp.ones_like, ("lora-gpt2-finnish",)),
    "Two directions": (directions, "RANK", 2, ("head-gpt2-german",)),
    "Eight directions": (directions, "RANK", 8, ("head-gpt2-german", "code")),
    "A refresh every 8 steps": (lean, "_EVERY", 8, ("code",)),
    "A clip of 4": (lean, "CLIP", 4.0, ("code", "prose", "added-tokens")),
}


def _runs(runner: Runner, setting: Setting, arm: Arm, file: str = _FILE) -> list[Record]:
    return [study.record(runner, setting, arm, seed, file) for seed in protocol.REPORT_SEEDS]


def _rivals(runner: Runner, name: str) -> list[Arm]:
    """All that the fine-tuning study has, or if it cut the vocabulary, a few of them."""
    setting = protocol.SETTINGS[name]
    by_title, _ = study.results(dataclasses.replace(runner, stored=True), setting)
    if not setting.vocabulary:
        return [x for curve in by_title.values() for x in curve if x.head not in protocol.OURS]
    tuned = by_title["Tuned AdamW"][0]
    return [ADAMW, *(tuned.at(0, -1) if setting.trained == "lora" else [tuned])]


def fine_tuning(runner: Runner, names: tuple[str, ...] = FINE_TUNING) -> None:
    def row(name: str) -> list[object]:
        setting, rivals = protocol.SETTINGS[name]._replace(vocabulary=0), _rivals(runner, name)
        results = study.reported(runner, setting, rivals) | {LEAN: _runs(runner, setting, LEAN)}
        seeds = tables.points(results, [LEAN, *rivals])
        if setting.trained == "head":  # A frozen head changes nothing there.
            seeds = np.pad(seeds, ((0, 0), (0, 1), (0, 0)))
        changes = (report.values(results[x], "log_odds").max() for x in (LEAN, ADAMW))
        return [
            *(tables.means(results, x) for x in (ADAMW, LEAN)),
            report.with_interval(np.array([curves.lead(x[0], x[1:]) for x in seeds])),
            "{:.2f}, {:.2f}".format(*changes),
        ]

    def title(name: str) -> str:
        return tables.title(protocol.SETTINGS[name]._replace(vocabulary=0)).replace("†", "")

    header = ["Setting", "Default AdamW", "`lean`", "Lead over the rivals' curve"]
    rows = ((title(x), functools.partial(row, x)) for x in names)
    report.print_rows([*header, "Largest change of log-odds, ours and AdamW's"], rows)


def added_tokens(runner: Runner) -> None:
    def row(arm: Arm, file: str) -> list[object]:
        runs = _runs(runner, protocol.SETTINGS["added-tokens"], arm, file)
        loss, forgetting, before, after = (
            report.values(runs, key) for key in ("loss", "forgetting", "added_before", "added")
        )
        return list(map(report.with_interval, (loss, after - before, forgetting)))

    arms = {
        "Default AdamW": (ADAMW, "fine_tuning"),
        "`lean`": (LEAN, _FILE),
        "`lean`, in half the steps": (LEAN._replace(length=0.5), _FILE),
    }
    rows = ((title, functools.partial(row, *x)) for title, x in arms.items())
    report.print_rows(["Added tokens", "Loss", "Loss on those tokens", "Forgetting"], rows)


def bfloat16(runner: Runner) -> None:
    """The head's own gain is the loss that it adds to the adapters', beside a frozen head."""

    def gain(dtype: str) -> np.ndarray:
        setting = protocol.SETTINGS["bfloat16"]._replace(rate=1e-5, dtype=dtype)
        frozen, trained = (report.values(_runs(runner, setting, x), "loss") for x in (FROZEN, LEAN))
        return frozen - trained

    def row() -> list[object]:
        wide, narrow = gain("float32"), gain("bfloat16")
        kept = "{:.0%} ± {:.0%}".format(*report.interval(narrow / wide))
        return [*map(report.with_interval, (wide, narrow)), kept]

    header = ["At a learning rate of 1e-5", "Gain in float32", "In bfloat16", "Kept"]
    report.print_rows(header, [("`lean`", row)])


def _pretrained(runner: Runner, name: str, seed: int, file: str = _FILE) -> Record:
    """A run at the learning rate of the setting's tuned AdamW."""
    rate = _stored(runner).options(name, _tuned(name))["rate"]
    return Study(runner, file).run(name, "lean", {"rate": rate}, seed)


def _stored(runner: Runner) -> Study:
    return Study(dataclasses.replace(runner, stored=True))


def _tuned(name: str) -> str:
    return "retuned" if name.startswith("batch") else "adamw"


def pretraining(runner: Runner, names: tuple[str, ...] = _PRETRAINING) -> None:
    stored = _stored(runner)

    def row(name: str) -> list[object]:
        runs = [_pretrained(runner, name, seed) for seed in stored.settings[name].seeds]
        others = _tuned(name), "as-retuned" if name.startswith("batch") else "paced"
        return [report.paired(runs, stored.report(name, arm)) for arm in others]

    rows = ((stored.settings[x].title, functools.partial(row, x)) for x in names)
    report.print_rows(["Setting", "`lean` against tuned AdamW", "Against `paced`"], rows)


@contextlib.contextmanager
def _changed(module: Any, name: str, value: Any) -> Iterator[None]:
    """No program that was traced with other constants may be used, inside or afterwards."""
    jax.clear_caches()
    with mock.patch.object(module, name, value):
        yield
    jax.clear_caches()


def ablations(runner: Runner) -> None:
    """On the tuning seed, and with the vocabulary cut where the setting has that."""

    def figures(name: str, file: str) -> str:
        if name not in protocol.SETTINGS:
            return f"{_pretrained(runner, name, protocol.TUNING_SEED, file)['loss']:.3f}"
        run = study.record(runner, protocol.SETTINGS[name], LEAN, protocol.TUNING_SEED, file)
        return report.signed(f"{run['loss']:+.3f}, {run['forgetting']:+.3f}")

    def row(module: Any, constant: str, value: Any, name: str) -> list[object]:
        label = f"{constant.strip('_').lower()}-{getattr(value, '__name__', value)}"
        as_it_is = figures(name, _FILE)
        with _changed(module, constant, value):
            return [name, as_it_is, figures(name, f"lean_ablations/{label}")]

    rows = (
        (title, functools.partial(row, *change, name))
        for title, (*change, names) in _ABLATIONS.items()
        for name in names
    )
    report.print_rows(["Change", "Setting", "`lean`", "Changed"], rows)
