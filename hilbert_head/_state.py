"""Optimizer state. Its classes, fields, shapes and dtypes are a stored format (docs/state.md).

A stored state covers every head that the transformation was given. A rule sees the same class
filled with the arrays of one head, which is why the fields of arrays are annotated loosely.
"""

from typing import Any, NamedTuple, TypeAlias

from jax import Array

LikeParams: TypeAlias = Any  # V × d arrays, in the parameters' tree and with their sharding.
PerHead: TypeAlias = Any  # A plain tuple with an array for each head. A Flax box would not fit it.

# The fields that are `LikeParams`. Every other field is `PerHead`, or one scalar for all heads.
LIKE_PARAMS = ("momentum", "debt")


class RowRmsState(NamedTuple):
    """The state of `scale_by_row_rms`."""

    count: Array  # type: ignore[assignment]
    row_rms: PerHead


class SeparateRowsState(NamedTuple):
    """The state of `separate_rows`."""

    count: Array  # type: ignore[assignment]


class HilbertState(NamedTuple):
    """The state of `hilbert`."""

    count: Array  # type: ignore[assignment]
    momentum: LikeParams
    row_rms: PerHead


class RowNormState(NamedTuple):
    """The state of `rownorm`."""

    count: Array  # type: ignore[assignment]
    momentum: LikeParams


class SinkhornState(NamedTuple):
    """The state of `sinkhorn`."""

    count: Array  # type: ignore[assignment]
    momentum: LikeParams


class RunningGramState(NamedTuple):
    """The state of `scale_by_running_gram`."""

    count: Array  # type: ignore[assignment]
    gram: PerHead
    preconditioner: PerHead


class LimitDiameterState(NamedTuple):
    """The state of `limit_diameter`. `debt` is the error-feedback residual, or None."""

    count: Array  # type: ignore[assignment]
    debt: LikeParams
    cut_share: Array
    largest_debt: Array


class PacedState(NamedTuple):
    """The state of `paced`. `debt` is the error-feedback residual, or None without `carry`."""

    count: Array  # type: ignore[assignment]
    row_rms: PerHead
    gram: PerHead
    preconditioner: PerHead
    debt: LikeParams
    cut_share: Array
    largest_debt: Array


class MonitoredPacedState(NamedTuple):
    """The state of `paced(monitor=True)`."""

    count: Array  # type: ignore[assignment]
    row_rms: PerHead
    gram: PerHead
    preconditioner: PerHead
    debt: LikeParams
    cut_share: Array
    largest_debt: Array
    diameter_bound: Array


class LeanState(NamedTuple):
    """The state of `lean`. Its last two figures are None without `monitor`."""

    count: Array  # type: ignore[assignment]
    row_rms: PerHead
    velocity: PerHead  # Each row's momentum along the directions.
    drift: PerHead  # The running sum of each row's part along the first direction,
    travel: PerHead  # that of its magnitude,
    variance: PerHead  # and that of its square over the floor.
    refreshes: PerHead  # How many gradients the fields from here to `skew` have seen.
    period: PerHead  # The stretch of 32 steps in which they saw the last one.
    floor: PerHead  # Its weight, and its two norms as shares of the largest.
    columns: PerHead  # Each column's share of the energy.
    column_gains: PerHead
    basis: PerHead  # The directions, as orthonormal rows.
    energy: PerHead  # Each direction's share.
    gains: PerHead  # The gain of each direction, and then that of all the others.
    skew: PerHead  # The mean cube of the rows' parts along the first direction.
    cut_share: Array | None
    diameter_bound: Array | None


AnyPacedState: TypeAlias = PacedState | MonitoredPacedState
