"""Stages that concern the whole model, each as a function that puts it around an optimizer.

Release 0.4.0 let the stages in `MOVED` stand inside `with_paced_head`. With that release installed,
this records a job with each, as a fixture for the upgrade:

    python tests/stages.py tests/data/stages_inside_0.4.0.msgpack
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import jobs
import optax
from optax import contrib

import hilbert_head as hh

LR, DECAY, STORED_AT = 0.01, 0.1, 12
CLIP = optax.clip_by_global_norm(0.2)


def adamw(learning_rate=LR, **options):
    return optax.adamw(learning_rate, weight_decay=DECAY, **options)


def paced(body, learning_rate=LR):
    return hh.with_paced_head(body, learning_rate, weight_decay=DECAY)


def by_layer(test):
    return lambda tree: jax.tree.map_with_path(lambda path, x: test(path[0].key), tree)


def freezing(layer):
    labels = by_layer(lambda name: "frozen" if name == layer else "trained")
    return lambda tx: optax.partition({"trained": tx, "frozen": optax.set_to_zero()}, labels)


def skip_large_losses(inner):
    """As MaxText and Levanter do it."""

    def update(grads, state, params, *, value):
        skipped = jax.tree.map(jnp.zeros_like, grads), state | {"skips": state["skips"] + 1}
        updates, new = inner.update(grads, state["inner_state"], params)
        return optax.tree.where(value > 9, skipped, (updates, state | {"inner_state": new}))

    def init(params):
        return {"inner_state": inner.init(params), "skips": jnp.zeros((), jnp.int32)}

    return optax.GradientTransformationExtraArgs(init, update)


def _either_side(stage, body=None):
    body = body or adamw(jobs.SCHEDULE)
    return lambda: paced(stage(body), jobs.SCHEDULE), lambda: stage(paced(body, jobs.SCHEDULE))


_ADAM = optax.scale_by_adam(), optax.add_decayed_weights(DECAY), optax.scale_by_learning_rate(LR)
_PLATEAU = contrib.reduce_on_plateau(factor=0.5, patience=2)
# The optimizer as 0.4.0 had it, and as it is written now.
MOVED = {
    "nothing": (lambda: hh.with_paced_head(adamw(), LR), lambda: paced(adamw())),
    "injected wrapper": (
        lambda: optax.inject_hyperparams(hh.with_paced_head)(adamw(), LR),
        lambda: optax.inject_hyperparams(hh.with_paced_head)(adamw(), LR, weight_decay=DECAY),
    ),
    "clip": _either_side(lambda tx: optax.chain(CLIP, tx)),
    "clip in a flat chain": (
        lambda: paced(optax.chain(CLIP, *_ADAM)),
        lambda: optax.chain(CLIP, paced(optax.chain(*_ADAM))),
    ),
    "apply_if_finite": _either_side(lambda tx: optax.apply_if_finite(optax.chain(CLIP, tx), 3)),
    "zero_nans": _either_side(lambda tx: optax.chain(optax.zero_nans(), tx)),
    "skip": _either_side(skip_large_losses),
    "skip between two injections": (
        lambda: optax.inject_hyperparams(paced)(
            optax.inject_hyperparams(lambda lr: skip_large_losses(adamw(lr)))(LR), LR
        ),
        lambda: optax.inject_hyperparams(
            lambda learning_rate: skip_large_losses(
                paced(optax.inject_hyperparams(lambda lr: adamw(lr))(LR), learning_rate)
            )
        )(LR),
    ),
    "plateau": _either_side(lambda tx: optax.chain(tx, _PLATEAU)),
    "frozen layer": _either_side(freezing("mlp")),
    "frozen head": (
        lambda: paced(freezing("lm_head")(adamw())),
        lambda: optax.chain(
            paced(freezing("lm_head")(adamw())), optax.freeze(by_layer(lambda x: x == "lm_head"))
        ),
    ),
    "injected rate": (
        lambda: paced(optax.inject_hyperparams(optax.adamw)(LR, weight_decay=DECAY)),
        lambda: optax.inject_hyperparams(
            lambda learning_rate: paced(adamw(learning_rate), learning_rate)
        )(LR),
    ),
    "schedule-free": (
        lambda: paced(contrib.schedule_free(adamw(b1=0), LR)),
        lambda: contrib.schedule_free(paced(adamw(b1=0)), LR),
    ),
}


def initial():
    return jobs.initial() | {"mlp": {"kernel": jnp.eye(jobs.D)}}


def step(tx, params, state, seed):
    """The updates and the new state. The loss that the optimizer is told never improves."""

    def loss(params):
        table = params["embed"]["embedding"] @ params["mlp"]["kernel"]
        return jobs.loss(params | {"embed": {"embedding": table}}, jobs.tokens(seed, 64))

    tx = optax.with_extra_args_support(tx)
    return tx.update(
        jax.grad(loss)(params), state, params, value=jnp.float32(10 if seed == 3 else 1)
    )


def _record(name):
    tx, params = MOVED[name][0](), initial()
    state = tx.init(params)
    if name == "injected rate":
        state = optax.tree.set(state, learning_rate=jnp.float32(LR / 10))
    for seed in range(STORED_AT):
        updates, state = step(tx, params, state, seed)
        params = optax.apply_updates(params, updates)
    return {"params": params, "state": state, "next": step(tx, params, state, STORED_AT)[0]}


if __name__ == "__main__":
    from flax import serialization  # The tests that use the stages also run without Flax.

    assert hh.__version__ == "0.4.0"
    Path(sys.argv[1]).write_bytes(serialization.to_bytes({x: _record(x) for x in MOVED}))
