"""What centring does to rare tokens' rows when the loss is not shift-invariant.

The demo model gives the logits. Each loss changes the gradient only slightly, so a rare row whose
step turns away from its step under the plain loss has been swamped by the mean row.
"""

import tempfile
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import hilbert_head as hh
from benchmarks.harness import table
from hilbert_head.cli.train import config, data, loop
from hilbert_head.cli.train.model import Decoder

Loss = Callable[[Array, Array], Array]
_plain = optax.softmax_cross_entropy_with_integer_labels
LOSSES: dict[str, Loss] = {
    "Plain": _plain,
    "z-loss 1e-4": lambda z, y: _plain(z, y) + 1e-4 * jax.nn.logsumexp(z, axis=-1) ** 2,
    "Soft-cap 30": lambda z, y: _plain(30 * jnp.tanh(z / 30), y),
    "Soft-cap 15": lambda z, y: _plain(15 * jnp.tanh(z / 15), y),
}
AXIS = {"vocab_axis": 0}
OPTIMIZERS = {
    "rownorm": hh.rownorm(1.0, **AXIS),
    "center_rows, then hilbert": optax.chain(hh.center_rows(**AXIS), hh.hilbert(1.0, **AXIS)),
    "hilbert": hh.hilbert(1.0, **AXIS),
}


def _unit(x: Array) -> Array:
    return x / jnp.linalg.norm(x, axis=1, keepdims=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        settings = config.Config(out=out, eval_every=400, checkpoint_every=0)
        corpus = data.load(settings)
        params = loop.train(settings, corpus=corpus).state.params
    model = Decoder(settings.model, corpus.vocab_size, jnp.float32, nnx.Rngs(0))
    nnx.update(model, params)
    tokens = corpus.validation.read(range(128))
    hidden, head = model.hidden(tokens[:, :-1]), params["lm_head"]["kernel"].T
    counts = np.bincount(np.asarray(corpus.train.parts[0].tokens), minlength=corpus.vocab_size)
    rare = np.argsort(counts, kind="stable")[: corpus.vocab_size // 4]

    def gradient(loss: Loss) -> Array:
        return jax.grad(lambda u: loss(hidden @ u.T, tokens[:, 1:]).mean())(head)

    def step(tx: optax.GradientTransformation, grad: Array) -> Array:
        update = jax.jit(tx.update)(grad, tx.init(grad))[0]
        return update - update.mean(0)  # Only some are centred, and no log-odds depends on that.

    grads = {name: gradient(loss) for name, loss in LOSSES.items()}
    table(
        ["Loss", "Mean row / median rare row"],
        (
            [k, jnp.linalg.norm(g.mean(0)) / jnp.median(jnp.linalg.norm(g[rare], axis=1))]
            for k, g in grads.items()
        ),
    )

    def agreement(tx: optax.GradientTransformation, grad: Array) -> str:
        cosines = jnp.sum(
            _unit(step(tx, grad)[rare]) * _unit(step(tx, grads["Plain"])[rare]), axis=1
        )
        return f"{cosines.mean():.3f} ({jnp.mean(cosines < 0):.0%})"

    table(
        ["Rare rows' cosine with the plain loss's step (share reversed)", *list(LOSSES)[1:]],
        (
            [name, *(agreement(tx, g) for g in list(grads.values())[1:])]
            for name, tx in OPTIMIZERS.items()
        ),
    )


if __name__ == "__main__":
    main()
