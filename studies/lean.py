"""What each part of `lean` buys, and the other forms that were tried where it misses a target."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hilbert_head._optimizers import lean
from hilbert_head._pieces import directions, floor, stepping
from studies import report
from studies.fine_tuning import protocol, study
from studies.fine_tuning.protocol import ADAMW, FROZEN, LEAN, LEAN_IN_HALF, Arm
from studies.pretraining.study import Study
from studies.runner import Runner

_HALF = ", half the steps"


class _Change(NamedTuple):
    """One constant or function of the library, replaced. `file` is where its runs are recorded."""

    file: str
    module: Any
    name: str
    value: Any
    settings: tuple[str, ...]


def _gain(factor: float, *settings: str) -> _Change:
    step_size = stepping.step_size
    return _Change(
        f"gain-{factor}", stepping, "step_size", lambda *x: factor * step_size(*x), settings
    )


def _no_floor(*gradient: Any) -> floor.Floor:
    found = floor.estimate_floor(*gradient)
    return found._replace(weight=0 * found.weight)


def _constant(module: Any, name: str, value: float, *settings: str) -> _Change:
    return _Change(f"{name.strip('_').lower()}-{value}", module, name, value, settings)


def _no_column_gains(shares: Array) -> Array:
    return jnp.ones_like(shares)


_MISSED = "head-chinese", "lora-gpt2-finnish", "added-subwords" + _HALF
_ABLATIONS = {
    "No boost": _constant(lean, "_BOOST", 0, "added-tokens"),
    "No momentum": _constant(lean, "_BETA", 0, "batch-16k"),
    "Two directions": _constant(directions, "RANK", 2, "lora-german", "code"),
    "Eight directions": _constant(directions, "RANK", 8, "lora-german", "code"),
    "A refresh every 8 steps": _constant(lean, "_EVERY", 8, "code"),
    "A clip of 4": _constant(lean, "CLIP", 4.0, "code", "prose", "added-tokens"),
}
_FORMS = {
    "1.5 times the step": _gain(1.5, *_MISSED, "all-finnish", "prose"),
    "4 times the step": _gain(4, "added-subwords" + _HALF, "added-tokens" + _HALF),
    "A boost of 6": _constant(lean, "_BOOST", 6, *_MISSED, "prose"),
    "A boost from a one-way share of 0.5": _constant(lean, "_ONE_WAY", 0.5, *_MISSED, "code"),
    "No floor": _Change("no-floor", lean, "estimate_floor", _no_floor, _MISSED),
    "No column gains": _Change("no-gains", directions, "column_gains", _no_column_gains, _MISSED),
}


def bfloat16(runner: Runner) -> None:
    """The head's own gain is the loss that it adds to the adapters', beside a frozen head."""

    def gain(dtype: str) -> np.ndarray:
        setting = protocol.SETTINGS["bfloat16"]._replace(rate=1e-5, dtype=dtype)
        frozen, trained = study.reported(runner, setting, [FROZEN, LEAN]).values()
        return report.values(frozen, "loss") - report.values(trained, "loss")

    def row() -> list[object]:
        wide, narrow = gain("float32"), gain("bfloat16")
        kept = "{:.0%} ± {:.0%}".format(*report.interval(narrow / wide))
        return [*map(report.with_interval, (wide, narrow)), kept]

    header = ["At a learning rate of 1e-5", "Gain in float32", "In bfloat16", "Kept"]
    report.print_rows(header, [("`lean`", row)])


@contextlib.contextmanager
def _changed(change: _Change) -> Iterator[None]:
    """No program that was traced with other constants may be used, inside or afterwards."""
    jax.clear_caches()
    with mock.patch.object(change.module, change.name, change.value):
        yield
    jax.clear_caches()


def _fine_tuned(runner: Runner, name: str, arm: Arm, file: str = study.FILE) -> str:
    setting = protocol.SETTINGS[name.removesuffix(_HALF)]
    run = study.record(runner, setting, arm, protocol.TUNING_SEED, file)
    return report.signed(f"{run['loss']:+.3f}, {run['forgetting']:+.3f}")


def _row(runner: Runner, change: _Change, name: str) -> list[object]:
    """The setting's name, and the results of its AdamW, of `lean` and of the changed `lean`."""
    file, pretraining = f"lean_ablations/{change.file}", Study(runner)
    if name in pretraining.settings:
        rival = "retuned" if name.startswith("batch") else "adamw"
        options, seed = pretraining.options(name, rival), protocol.TUNING_SEED
        ours = name, "lean", {"rate": options["rate"]}, seed
        runs = [pretraining.run(name, "adamw", options, seed), pretraining.run(*ours)]
        with _changed(change):
            runs.append(Study(runner, file).run(*ours))
        return [name, *(f"{x['loss']:.3f}" for x in runs)]
    arm = LEAN_IN_HALF if name.endswith(_HALF) else LEAN
    cells = [_fine_tuned(runner, name, x) for x in (ADAMW, arm)]
    with _changed(change):
        return [name, *cells, _fine_tuned(runner, name, arm, file)]


def _table(changes: dict[str, _Change], runner: Runner) -> None:
    rows = (
        (title, functools.partial(_row, runner, change, name))
        for title, change in changes.items()
        for name in change.settings
    )
    report.print_rows(["Change", "Setting", "AdamW", "`lean`", "Changed"], rows)


ablations, forms = functools.partial(_table, _ABLATIONS), functools.partial(_table, _FORMS)
