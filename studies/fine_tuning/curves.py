"""Comparing runs as points of (loss on the new text, forgetting), where less of both is better."""

import numpy as np

# How much the new text's loss counts, beside forgetting. Together they add up to 1.
_WEIGHTS = np.linspace([0, 1], [1, 0], 1001)


def lead(point: np.ndarray, rivals: np.ndarray) -> float:
    """How many nats can be added to both of a point's losses before it is on the rivals' frontier.

    It is negative if a point on that frontier is better on both counts.
    """
    return float(np.max(np.min((rivals - point) @ _WEIGHTS.T, axis=0)))
