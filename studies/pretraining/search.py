"""Tuning: a walk along one option at a time, which makes exactly as many runs as it is given."""

import itertools
from collections.abc import Callable, Sequence

from studies.pretraining.protocol import Axis, Options


def _rates(middle: float, factor: float) -> Axis:
    return Axis("rate", tuple(float(f"{middle * factor**i:.3g}") for i in range(-8, 9)), 8)


def untuned(rate: float, axes: Sequence[Axis]) -> Options:
    return {"rate": rate} | {axis.name: axis.values[axis.start] for axis in axes}


def tune(
    loss: Callable[[Options], float], rate: float, axes: Sequence[Axis], budget: int
) -> Options:
    """The rate by factors of 2, then each of `axes`, then all again with ever finer rates.

    Along an axis it goes on while the loss falls, but leaves a run for each axis not yet tried.
    """
    best = untuned(rate, axes)
    tried = {tuple(best.values()): loss(best)}

    def walk(axis: Axis, direction: int, most: int) -> bool:
        nonlocal best
        start, i = best, axis.values.index(best[axis.name]) + direction
        while 0 <= i < len(axis.values) and len(tried) < most:
            trial = best | {axis.name: axis.values[i]}
            if (key := tuple(trial.values())) not in tried:
                tried[key] = loss(trial)
            if not tried[key] < tried[tuple(best.values())]:
                break
            best, i = trial, i + direction
        return best is not start

    for sweep in itertools.count():
        for place, axis in enumerate([_rates(best["rate"], 2 ** (0.5**sweep)), *axes]):
            most = budget - (0 if sweep else len(axes) - place)
            if not walk(axis, 1, most):
                walk(axis, -1, most)
        if len(tried) >= budget or sweep == budget:
            break
    return best
