"""Every transformation, for the tests that hold for all of them."""

import pytest

import hilbert_head as hh

FACTORIES = {
    "center_rows": (hh.center_rows, {}),
    "newton_schulz": (hh.scale_by_newton_schulz, {}),
    "normalize_rows": (hh.normalize_rows, {}),
    "row_rms": (hh.scale_by_row_rms, {}),
    "row_rms_floored": (hh.scale_by_row_rms, {"relative_eps": 1.0}),
    "separate_rows": (hh.separate_rows, {}),
    "separate_exact": (hh.separate_rows, {"exact": True}),
    "normalize_diameter": (hh.normalize_diameter, {}),
    "diameter_exact": (hh.normalize_diameter, {"exact": True}),
    "monitor": (hh.monitor_geometry, {"exact_every": 2}),
    "running_gram": (hh.scale_by_running_gram, {}),
    "limit_diameter": (hh.limit_diameter, {"max_diameter": 0.1}),
    "paced": (hh.paced, {"learning_rate": 0.1}),
    "paced_no_carry": (hh.paced, {"learning_rate": 0.1, "carry": False}),
    "paced_floored": (hh.paced, {"learning_rate": 0.1, "relative_eps": 1.0}),
    "paced_monitored": (hh.paced, {"learning_rate": 0.1, "monitor": True}),
    "lean": (hh.lean, {"learning_rate": 0.1}),
    "lean_monitored": (hh.lean, {"learning_rate": 0.1, "monitor": True}),
    "hilbert": (hh.hilbert, {"learning_rate": 0.1}),
    "rownorm": (hh.rownorm, {"learning_rate": 0.1}),
    "sinkhorn": (hh.sinkhorn, {"learning_rate": 0.1}),
}
# `make test` leaves these to `make test-all`. They are slow to compile, or close to another.
_SLOW = {"separate_rows", "separate_exact", "diameter_exact", "monitor", "row_rms_floored"}
_SLOW |= {"paced_floored", "paced_monitored", "lean_monitored"}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in _SLOW)) for name in FACTORIES]
# Those whose matmuls differ between platforms, with the accelerators that they are also run as on.
_EMULATED = [
    pytest.param(
        name,
        marks=[pytest.mark.as_on(platform), pytest.mark.slow(but="paced as on cuda")],
        id=f"{name} as on {platform}",
    )
    for name, platform in [
        ("paced", "cuda"),
        ("paced", "tpu"),
        ("paced_floored", "cuda"),
        ("lean", "cuda"),
        ("running_gram", "cuda"),
        ("hilbert", "cuda"),
        ("sinkhorn", "cuda"),
        ("newton_schulz", "tpu"),
    ]
]
each = pytest.mark.parametrize("name", [*NAMES, *_EMULATED])


def make(name, **options):
    factory, defaults = FACTORIES[name]
    return factory(**defaults | options)
