"""Optax transformations that bound how far a language-model head's update moves any log-odds.

A head has a row for each of V tokens, and d is the hidden size. An update's diameter is the largest
distance between two of its rows. Start with `lean_adamw`. The examples assume
`import hilbert_head as hh`, and JAX, `jax.numpy` as `jnp` and Optax.
"""

import importlib
from types import ModuleType

from hilbert_head._geometry.measure import (
    closest_pair,
    diameter,
    diameter_bound,
    farthest_pair,
    hidden_norm_bound,
    hilbert_distance,
    hilbert_rms,
    maximize_separation,
)
from hilbert_head._geometry.pairs import Pair
from hilbert_head._model.finding.in_tree import FoundHead, find_head
from hilbert_head._model.moving.adapt import adapt_state
from hilbert_head._model.routing.labels import head_labels, model_labels
from hilbert_head._model.routing.lean_adamw import lean_adamw
from hilbert_head._model.routing.with_head import with_paced_head
from hilbert_head._monitor import MonitorState, monitor_geometry, read_geometry
from hilbert_head._optimizers.hilbert import hilbert
from hilbert_head._optimizers.lean import lean
from hilbert_head._optimizers.paced import paced
from hilbert_head._optimizers.rownorm import rownorm
from hilbert_head._optimizers.sinkhorn import sinkhorn
from hilbert_head._pieces.centring import center_rows
from hilbert_head._pieces.limit import limit_diameter
from hilbert_head._pieces.newton_schulz import scale_by_newton_schulz
from hilbert_head._pieces.normalize import normalize_diameter, normalize_rows
from hilbert_head._pieces.row_rms import scale_by_row_rms
from hilbert_head._pieces.separate import separate_rows
from hilbert_head._pieces.whitening import scale_by_running_gram
from hilbert_head._state import (
    HilbertState,
    LeanState,
    LimitDiameterState,
    MonitoredPacedState,
    PacedState,
    RowNormState,
    RowRmsState,
    RunningGramState,
    SeparateRowsState,
    SinkhornState,
)

__version__ = "0.5.0"

__all__ = [
    "FoundHead",
    "HilbertState",
    "LeanState",
    "LimitDiameterState",
    "MonitorState",
    "MonitoredPacedState",
    "PacedState",
    "Pair",
    "RowNormState",
    "RowRmsState",
    "RunningGramState",
    "SeparateRowsState",
    "SinkhornState",
    "adapt_state",
    "center_rows",
    "closest_pair",
    "diameter",
    "diameter_bound",
    "farthest_pair",
    "find_head",
    "head_labels",
    "hidden_norm_bound",
    "hilbert",
    "hilbert_distance",
    "hilbert_rms",
    "lean",
    "lean_adamw",
    "limit_diameter",
    "maximize_separation",
    "model_labels",
    "monitor_geometry",
    "normalize_diameter",
    "normalize_rows",
    "paced",
    "read_geometry",
    "rownorm",
    "scale_by_newton_schulz",
    "scale_by_row_rms",
    "scale_by_running_gram",
    "separate_rows",
    "sinkhorn",
    "with_paced_head",
]


def __getattr__(name: str) -> ModuleType:
    """`hilbert_head.keras` is imported on first use, because it imports Keras."""
    if name != "keras":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.keras")
