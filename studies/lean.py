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
from studies.fine_tuning import protocol, study
from studies.fine_tuning.protocol import FROZEN, LEAN, Arm, Setting
from studies.pretraining.study import Study
from studies.runner import Record, Runner

_FILE = "lean"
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


def _runs(runner: Runner, setting: Setting, arm: Arm) -> list[Record]:
    return [study.record(runner, setting, arm, seed, _FILE) for seed in protocol.REPORT_SEEDS]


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
    """On the tuning seed."""

    def figures(name: str, file: str) -> str:
        if name not in protocol.SETTINGS:
            return f"{_pretrained(runner, name, protocol.TUNING_SEED, file)['loss']:.3f}"
        run = study.record(runner, protocol.SETTINGS[name], LEAN, protocol.TUNING_SEED, file)
        return report.signed(f"{run['loss']:+.3f}, {run['forgetting']:+.3f}")

    def row(module: Any, constant: str, value: Any, name: str) -> list[object]:
        label = f"{constant.strip('_').lower()}-{getattr(value, '__name__', value)}"
        as_it_is = figures(name, study.FILE if name in protocol.SETTINGS else _FILE)
        with _changed(module, constant, value):
            return [name, as_it_is, figures(name, f"lean_ablations/{label}")]

    rows = (
        (title, functools.partial(row, *change, name))
        for title, (*change, names) in _ABLATIONS.items()
        for name in names
    )
    report.print_rows(["Change", "Setting", "`lean`", "Changed"], rows)
