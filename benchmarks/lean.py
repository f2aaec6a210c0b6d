"""`lean` beside AdamW and Adafactor, measured on whatever device is present.

`head` times a head's update and its addition, with the parameters and the state donated. `optax`
and `keras` time whole models through the calls that users make, with tracing and compiling.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hilbert_head as hh
from benchmarks.harness import SHAPES, machine, table
from hilbert_head.check import numerics
from hilbert_head.check.timing import LEAN_PERIOD, optimizers

ADAMW, ADAFACTOR, LEAN = "optax.adamw", "optax.adafactor", "lean"
MODELS = {"Small": (4096, 128, 2), "Large": (50257, 768, 12)}  # Tokens, width and layers.


def _step(tx: optax.GradientTransformation, params: Any, state: Any, grads: Any) -> Any:
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def _timed(
    tx: optax.GradientTransformation, grads: Any, warm_up: int, steps: int
) -> tuple[float, float, float]:
    """Seconds to trace and compile, seconds a step, and the bytes of temporaries."""
    params = jax.tree.map(lambda x: jnp.full_like(x, 0.02), grads)
    start = time.perf_counter()
    carried = params, tx.init(params)
    step = jax.jit(functools.partial(_step, tx), donate_argnums=(0, 1))
    compiled = step.lower(*carried, grads).compile()
    times = [time.perf_counter() - start]
    for count in (warm_up, steps):
        start = time.perf_counter()
        for _ in range(count):
            carried = jax.block_until_ready(compiled(*carried, grads))
        times.append(time.perf_counter() - start)
    return times[0], times[2] / steps, compiled.memory_analysis().temp_size_in_bytes


def _steps(name: str) -> tuple[int, int]:
    """`lean` is timed over a whole period, after its first steps, which all refresh."""
    return (8, LEAN_PERIOD) if LEAN in name else (1, 4)


def head(shapes: list[tuple[int, int]]) -> None:
    where = jnp.zeros(()).sharding

    def row(height: int, width: int, dtype: str, leaf: str) -> list[object]:
        rows = numerics.gradients(2048, width, 1)[0].astype(dtype)
        grad = numerics.repeated(rows, height, where)
        grad = jax.block_until_ready(grad.T) if leaf == "weight" else grad
        names = ADAMW, ADAFACTOR, LEAN
        found = [_timed(optimizers()[x], {leaf: grad}, *_steps(x)) for x in names]
        adamw, adafactor, lean = (seconds for _, seconds, _ in found)
        ratios = lean / adamw, lean / adafactor, found[2][2] / grad.nbytes
        times = (1e3 * x for x in (adamw, adafactor, lean))
        return [" × ".join(map(str, grad.shape)), dtype, *times, *(f"{x:.2f}" for x in ratios)]

    header = ["Head", "Type", "AdamW, ms", "Adafactor, ms", "`lean`, ms", "Of AdamW's"]
    cases = ((*x, dtype) for x in shapes for dtype in ("float32", "bfloat16"))
    rows = (row(*x, leaf) for x in cases for leaf in ("weight", "kernel"))
    table([*header, "Of Adafactor's", "Temporaries, heads"], rows)


def through_optax() -> None:
    def tree(tokens: int, width: int, layers: int) -> dict[str, Any]:
        shapes = {"embed/embedding": (tokens, width), "lm_head/kernel": (width, tokens)}
        for i in range(layers):
            shapes |= {f"layers_{i}/attention/{x}/kernel": (width, width) for x in "qkvo"}
            shapes[f"layers_{i}/mlp/up/kernel"] = width, 4 * width
            shapes[f"layers_{i}/mlp/down/kernel"] = 4 * width, width
            shapes[f"layers_{i}/norm/scale"] = (width,)
        rng = np.random.default_rng(0)
        return {k: jnp.asarray(rng.standard_normal(x, np.float32)) for k, x in shapes.items()}

    def rows() -> Iterator[list[object]]:
        for title, sizes in MODELS.items():
            grads = tree(*sizes)
            for name, factory in (("optax.adamw", optax.adamw), ("lean_adamw", hh.lean_adamw)):
                jax.clear_caches()
                first, step, _ = _timed(factory(1e-4), grads, 8, LEAN_PERIOD)
                yield [title, name, first, 1e3 * step]

    table(["Model", "Optimizer", "Init, trace and compile, s", "Update, ms"], rows())


def through_keras() -> None:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    def timed(wrap: Callable[..., Any], tokens: int, width: int, layers: int) -> list[float]:
        jax.clear_caches()
        hidden = (keras.layers.Dense(width, "gelu") for _ in range(layers))
        first, last = keras.layers.Embedding(tokens, width), keras.layers.Dense(tokens)
        model = keras.Sequential([keras.Input((64,), dtype="int32"), first, *hidden, last])
        batch = np.random.default_rng(0).zipf(1.3, (1, 65)) % tokens
        times = [time.perf_counter()]
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(wrap(keras.optimizers.AdamW(1e-4), model), loss)
        for steps in (1, 7, LEAN_PERIOD):
            text = batch.repeat(steps, 0)
            model.fit(text[:, :-1], text[:, 1:], batch_size=1, verbose=0)
            times.append(time.perf_counter())
        return [times[1] - times[0], 1e3 * (times[3] - times[2]) / LEAN_PERIOD]

    wrappers = {"AdamW": lambda x, _: x, "with_lean_head": hh.keras.with_lean_head}
    rows = ([x, y, *timed(wrap, *MODELS[x])] for x in MODELS for y, wrap in wrappers.items())
    table(["Keras model", "Optimizer", "Compile and first step, s", "Step of 64 tokens, ms"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["head", "optax", "keras"])
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("V", "D"))
    flags = parser.parse_args()
    print(machine())
    heads = functools.partial(head, flags.shape or SHAPES)
    {"head": heads, "optax": through_optax, "keras": through_keras}[flags.part]()
