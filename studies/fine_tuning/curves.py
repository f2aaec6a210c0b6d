"""Comparing runs as points of (loss on the new text, forgetting), where less of both is better."""

import numpy as np

# How much the new text's loss counts, beside forgetting. Together they add up to 1.
_WEIGHTS = np.linspace([0, 1], [1, 0], 1001)


def lead(point: np.ndarray, rivals: np.ndarray) -> float:
    """How many nats can be added to both of a point's losses before it is on the rivals' frontier.

    It is negative if a point on that frontier is better on both counts.
    """
    return float(np.max(np.min((rivals - point) @ _WEIGHTS.T, axis=0)))


def at_loss(wanted: float, losses: np.ndarray, values: np.ndarray) -> float:
    """The value where a curve from (0, 0) first gets down to the `wanted` loss, or else NaN."""
    losses, values = np.append(0, losses), np.append(0, values)
    if not (i := int(np.argmax(losses <= wanted))):
        return np.nan
    return float(np.interp(wanted, losses[[i, i - 1]], values[[i, i - 1]]))
