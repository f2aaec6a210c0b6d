"""Real widths under XLA's default flags, which the rest of the suite turns down to save time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_SCRIPT = """
import sys
import jax
import numpy as np
import reference as ref
from catalogue import FACTORIES, make

width, axis = map(int, sys.argv[1:3])
grad = np.moveaxis(ref.widened(width, rows=300), 0, axis)
for name in sys.argv[3:] or FACTORIES:
    step = np.moveaxis(ref.once(make(name, vocab_axis=axis), grad), axis, 0)
    assert np.isfinite(step).all() and step.any(), name
    if name == "newton_schulz":
        assert ref.error(step, ref.newton_schulz(np.moveaxis(grad, axis, 0))) < 2e-3
    if name == "paced":
        assert ref.error(step, ref.paced([np.moveaxis(grad, axis, 0)], 0.1)[0]) < 2e-4
    if name == "lean":
        assert ref.error(step, *ref.lean([np.moveaxis(grad, axis, 0)], 0.1)) < 1e-3
    if name == "hilbert":
        assert 0.05 < ref.diameter(step) <= 0.1
"""


@pytest.mark.slow(but="^1000")
@pytest.mark.parametrize(
    "case",
    [
        "1024 0",
        "896 1 lean newton_schulz hilbert",
        "1000 0 lean newton_schulz",
        "2048 1 newton_schulz",
    ],
)
def test_compiles_and_runs(case):
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(__file__).parents[1])}
    # The limit only turns a compiler that never ends into a failure.
    command = [sys.executable, "-c", _SCRIPT, *case.split()]
    subprocess.run(command, env=environment, timeout=600, check=True)
