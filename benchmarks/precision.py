"""How far each platform's matmuls take an update from float64, on GPT-2's head gradients.

The GPU's and the TPU's programs run on this machine's CPU, with their arithmetic emulated.
"""

import jax
import numpy as np
import optax

import hilbert_head as hh
from benchmarks import gradients
from benchmarks.harness import machine, table
from hilbert_head.check import reference
from tests import emulation

STEPS = 4


def _updates(tx: optax.GradientTransformation, grads: list[np.ndarray]) -> list[np.ndarray]:
    state, update, found = tx.init(grads[0]), jax.jit(tx.update), []
    for grad in grads:
        result, state = update(grad, state)
        found.append(np.asarray(result))
    return found


def _error(found: list[np.ndarray], wanted: list[np.ndarray]) -> str:
    pairs = zip(found, wanted, strict=True)
    return f"{max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs):.3%}"


if __name__ == "__main__":
    print(machine())
    grads = [np.asarray(gradients.gpt2_batch(i)) for i in range(STEPS)]
    height, width = grads[0].shape
    paced, orthogonal = reference.paced(grads, 1, center=True), [reference.newton_schulz(grads[0])]
    lean = list(reference.lean(grads, 1))

    def row(platform: str) -> list[object]:
        with emulation.as_on(platform):
            centred = _updates(hh.paced(1.0, center=True, vocab_axis=0), grads)
            leaner = _updates(hh.lean(1.0, vocab_axis=0), grads)
            iterated = _updates(hh.scale_by_newton_schulz(vocab_axis=0), grads[:1])
        return [
            platform,
            _error(leaner, lean),
            _error(centred, paced),
            _error(iterated, orthogonal),
        ]

    header = ["`lean`'s error", "`paced`'s error", "Newton–Schulz's error"]
    table([f"{height} × {width}", *header], map(row, ("cpu", *emulation.ACCELERATORS)))
