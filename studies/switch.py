"""Switches a run from AdamW to `paced` half way, with `adapt_state`.

The demo's model has AdamW on everything. Each figure is a mean over three seeds, against the same
run without the switch: the most that the held-out loss is higher in the next 40 steps, and the
difference at the end.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

import hilbert_head as hh
from benchmarks.harness import table
from hilbert_head.cli.train import config, data, loop, mesh, optimizer, step

SETTINGS, HALF, WATCHED = config.Config(accumulate=8), 200, 40
SCHEDULE = optimizer.schedule(0.01, SETTINGS)


@functools.partial(jax.jit, static_argnums=0)
def _apply(tx: Any, params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
    updates, state = tx.update(optax.clip_by_global_norm(1.0).update(grads, ())[0], state, params)
    return optax.apply_updates(params, updates), state


def _rows() -> Iterator[list[object]]:
    corpus = data.load(SETTINGS)
    program = step.Program(SETTINGS, corpus.vocab_size, mesh.build(SETTINGS))
    held_out = [loop.read_batch(program, corpus.validation, i) for i in range(32)]

    def train(tx: Any, params: Any, state: Any, steps: range, seed: int) -> tuple[Any, Any, list]:
        losses = []
        for i in steps:
            batch = loop.read_batch(program, corpus.train, seed * SETTINGS.steps + i)
            params, state = _apply(tx, params, state, program.gradient(params, batch)[1])
            if HALF <= i < HALF + WATCHED or i == SETTINGS.steps - 1:
                batches = held_out[:2] if i < HALF + WATCHED else held_out
                losses.append(np.mean([program.losses(params, x) for x in batches]))
        return params, state, losses

    for b2 in (0.95, 0.999):
        body, gaps = optax.adamw(SCHEDULE, b2=b2), dict[str, list]()
        cold = hh.with_paced_head(body, lambda count: SCHEDULE(count + HALF), weight_decay=1e-4)
        warm = hh.with_paced_head(body, SCHEDULE, weight_decay=1e-4)
        for seed in range(3):
            params = program.init(seed).params
            params, old, _ = train(body, params, body.init(params), range(HALF), seed)
            rest = functools.partial(train, params=params, steps=range(HALF, 2 * HALF), seed=seed)
            unswitched = rest(body, state=old)[2]
            moved = hh.adapt_state(old, warm.init(params), b2=b2)
            fresh = moved.inner_states | {"head": cold.init(params).inner_states["head"]}
            starts = {"cold": (cold, moved._replace(inner_states=fresh)), "warm": (warm, moved)}
            for name, (tx, state) in starts.items():
                gap = np.subtract(rest(tx, state=state)[2], unswitched)
                gaps.setdefault(name, []).append([gap[:-1].max(), gap[-1]])
        for name, found in gaps.items():
            yield [b2, name, *(f"{x:+.3f}" for x in np.mean(found, axis=0))]


if __name__ == "__main__":
    table(["AdamW's β2", "Start", "Worst bump", "Final loss"], _rows())
