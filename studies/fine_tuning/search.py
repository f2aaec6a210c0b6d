"""Tunes a rival to be as hard as it can be: to forget least at the loss that `lean` reaches."""

from collections.abc import Callable

import numpy as np

from studies.fine_tuning import curves, protocol
from studies.fine_tuning.protocol import LEAN, Arm

Point = Callable[[Arm], np.ndarray]  # An arm's loss and forgetting on the tuning seed.
_LOWEST_NOTCH = -16
# By ε = 1, every entry of a clipped gradient is below ε, and AdamW has become SGD with momentum.
_ALWAYS, _LARGER, _SMALLER = (1e-3, 1e-2), (1e-1, 1.0), (1e-4, 1e-5, 1e-6)
EPSILONS = sorted([dict(protocol.ADAMW.options)["eps"], *_SMALLER, *_ALWAYS, *_LARGER])


def matched(point: Point, arm: Arm) -> Arm:
    """The arm at the notch just short of `lean`'s loss, so that the next notch reaches it.

    If no learning rate reaches it, the next notch has about the arm's lowest loss.
    """
    wanted = point(LEAN)[0]

    def loss(notch: int) -> float:
        return point(arm._replace(notch=notch))[0]

    notch = arm.notch
    while loss(notch) > wanted:
        lower = (x for x in (notch + 2, notch - 2) if x >= _LOWEST_NOTCH and loss(x) < loss(notch))
        if (better := next(lower, None)) is None:
            return arm._replace(notch=notch - 1)
        notch = better
    while notch > _LOWEST_NOTCH and loss(notch - 2) <= wanted:
        notch -= 2
    return arm._replace(notch=notch - 2 if loss(notch - 1) <= wanted else notch - 1)


def _best(tried: dict[Arm, float]) -> Arm:
    return min(tried, key=tried.__getitem__)


def adamw_trials(point: Point, head: str) -> dict[Arm, float]:
    """`lean`'s lead over each AdamW that was tried, so the one with the least is the best.

    ε starts at its default, 1e-3 and 1e-2, and moves by decades until it is past its best. Then
    lower values of β1 are tried.
    """
    tried: dict[Arm, float] = {}

    def add(notch: int, **options: float) -> Arm:
        arm = matched(point, protocol.adamw(head, **options)._replace(notch=notch))
        tried[arm] = curves.lead(point(LEAN), np.array(list(map(point, arm.at(0, 1)))))
        return arm

    default = last = add(0)
    rise = 2
    for eps in _ALWAYS + _LARGER:
        if eps in _LARGER and _best(tried) != last:
            break
        # A larger ε shortens every update, so the search starts from a higher learning rate.
        arm = add(last.notch + rise + 1, eps=eps)
        last, rise = arm, arm.notch - last.notch + 1
    for eps in _SMALLER:
        if dict(_best(tried).options)["eps"] < 20 * eps:
            add(default.notch + 1, eps=eps)
    for b1 in (0.5, 0.0):
        before = _best(tried)
        if add(before.notch + 1, eps=dict(before.options)["eps"], b1=b1) != _best(tried):
            break
    return tried


def tuned_adamw(point: Point, head: str) -> Arm:
    return _best(adamw_trials(point, head))
