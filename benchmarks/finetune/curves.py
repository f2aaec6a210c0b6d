"""Comparing runs as points of (loss on the new text, forgetting), where less of both is better."""

import numpy as np

# How much the new text's loss counts, beside forgetting. Together they add up to 1.
_WEIGHTS = np.linspace([0, 1], [1, 0], 1001)


def unbeaten(points: np.ndarray) -> list[int]:
    """The indices of the points that no single other point beats on both counts."""
    return [i for i, point in enumerate(points) if not (points < point).all(axis=1).any()]


def frontier(points: np.ndarray) -> list[int]:
    """The indices of the points that are the best under some weighting, by rising loss."""
    best = set(np.argmin(points @ _WEIGHTS[1:-1].T, axis=0).tolist())
    return sorted(best, key=lambda index: points[index, 0])


def lead(point: np.ndarray, rivals: np.ndarray) -> float:
    """How many nats can be added to both of a point's losses before it is on the rivals' frontier.

    It is negative if a point on that frontier is better on both counts.
    """
    return float(np.max(np.min((rivals - point) @ _WEIGHTS.T, axis=0)))


def forgetting_at(loss: float, points: np.ndarray) -> float:
    """The frontier's forgetting at this loss, or at its nearest end if it does not go that far."""
    return float(np.interp(loss, *points[frontier(points)].T))
