"""Small training jobs with a real loss: a bigram model on Zipf-distributed tokens.

Releases store these jobs in mid-run, so a change here must leave their trees and data as they are.
"""

import jax
import numpy as np
import optax
import reference as ref

import hilbert_head as hh

V, D, ADDED, STORED_AT = 160, 8, 16, 200
SCHEDULE = optax.cosine_decay_schedule(0.01, 400)
DECAY = 1e-4
BODY = optax.adamw(SCHEDULE, weight_decay=DECAY)


def routed(head):
    return optax.partition({"head": head, "body": BODY}, hh.head_labels)


OPTIMIZERS = {
    "paced": lambda: hh.with_paced_head(BODY, SCHEDULE, weight_decay=DECAY),
    "no_carry": lambda: hh.with_paced_head(
        BODY, SCHEDULE, weight_decay=DECAY, carry=False, relative_eps=3
    ),
    "monitored": lambda: hh.with_paced_head(
        BODY, SCHEDULE, weight_decay=DECAY, monitor=True, beta=0.6
    ),
    "monitored_no_carry": lambda: hh.with_paced_head(
        BODY, SCHEDULE, weight_decay=DECAY, monitor=True, carry=False
    ),
    "injected": lambda: optax.inject_hyperparams(hh.with_paced_head)(
        BODY, SCHEDULE, weight_decay=DECAY
    ),
    "injected_no_carry": lambda: routed(optax.inject_hyperparams(hh.paced)(SCHEDULE, carry=False)),
    "added_tokens": lambda: hh.with_paced_head(BODY, SCHEDULE, weight_decay=DECAY),
    "sinkhorn": lambda: routed(hh.sinkhorn(SCHEDULE)),
    "rownorm": lambda: routed(hh.rownorm(SCHEDULE)),
    "hilbert": lambda: routed(hh.hilbert(0.03)),
    "lean": lambda: hh.lean_adamw(SCHEDULE),
    "monitored_lean": lambda: hh.lean_adamw(SCHEDULE, monitor=True),
    "injected_lean": lambda: optax.inject_hyperparams(hh.lean_adamw)(SCHEDULE),
}


def tokens(seed, *shape):
    """Inputs and their targets. Half of the vocabulary is never a target."""
    inputs, noise = np.random.RandomState(seed).zipf(1.4, (2, *shape)) % V
    return inputs.astype(np.int32), ((7 * inputs + noise) % (V // 2)).astype(np.int32)


def initial(vocabulary=V):
    table, head = (0.3 * ref.gaussian(vocabulary, D, seed=seed) for seed in (0, 1))
    return {"embed": {"embedding": table}, "lm_head": {"kernel": head.T}}


def loss(params, batch):
    logits = (params["embed"]["embedding"][batch[0]] + 0.5) @ params["lm_head"]["kernel"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def train(tx, job, batches):
    """The job after these batches, and the held-out loss after each of them."""

    def step(job, batch):
        grads = jax.grad(loss)(job["params"], batch)
        updates, state = tx.update(grads, job["state"], job["params"])
        params = optax.apply_updates(job["params"], updates)
        return {"params": params, "state": state}, loss(params, tokens(0, 1024))

    return jax.lax.scan(step, job, batches)


def fresh(name, vocabulary=V):
    return {"params": initial(vocabulary), "state": OPTIMIZERS[name]().init(initial(vocabulary))}


def template(name):
    """A job with the shapes that `in_mid_run` gives."""
    return fresh(name, V + ADDED * (name == "added_tokens"))


def in_mid_run(name):
    job = train(OPTIMIZERS[name](), fresh(name), tokens(1, STORED_AT, 64))[0]
    if name != "added_tokens":
        return job
    grown = template(name)
    params = jax.tree.map(
        lambda new, old: jax.lax.dynamic_update_slice(0 * new, old, (0, 0)),
        grown["params"],
        job["params"],
    )
    return {"params": params, "state": hh.adapt_state(job["state"], grown["state"])}


def next_losses(name, job):
    return np.asarray(train(OPTIMIZERS[name](), job, tokens(2, 30, 64))[1])


# The stem of each stored Keras file, its head's rule, and the key of the losses that followed.
KERAS_FILES = {"model": ("paced", "keras_losses"), "lean": ("lean", "keras_lean_losses")}


def keras_model(rule):
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers.Embedding(V, D, name="embed"), keras.layers.Dense(V, name="lm_head")
    model = keras.Sequential([keras.Input((8,), dtype="int32"), *layers], name="bigram")
    optimizer = getattr(hh.keras, f"with_{rule}_head")(keras.optimizers.AdamW(0.01), model)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def keras_losses(model, epochs):
    return model.fit(*tokens(3, 128, 8), 8, epochs, verbose=0, shuffle=False).history["loss"]
