"""python -m integrations.ten_optimizers [maxtext|levanter]

Wraps optimizers as JAX codebases build them, and compares the body's updates and the head's decay
with the unwrapped ones. MaxText's and Levanter's come from their own code, in the venvs that
in_maxtext.py and in_levanter.py describe. The others follow the settings of published scripts.
"""

import sys
import types
from typing import Any

import jax
import numpy as np
import optax

import hilbert_head as hh

SCHEDULE = optax.warmup_cosine_decay_schedule(0, 0.01, 2, 10)
SHAPES = {
    "embed": {"embedding": (512, 128)},
    "mlp": {"kernel": (128, 256), "bias": (256,)},
    "norm": {"scale": (128,)},
    "lm_head": {"kernel": (128, 512)},
}
Optimizers = dict[str, tuple[Any, optax.Schedule]]


def scripts() -> Optimizers:
    def by_name(params: Any) -> Any:
        return {k: {x: x != "bias" and k != "norm" for x in layer} for k, layer in params.items()}

    def by_rank(params: Any) -> Any:
        return jax.tree.map(lambda x: x.ndim > 1, params)

    clip = optax.clip_by_global_norm(1.0)
    found = {
        "Transformers: AdamW, mask by name": optax.adamw(SCHEDULE, weight_decay=0.1, mask=by_name),
        "Transformers: Adafactor": optax.adafactor(SCHEDULE),
        "Tunix: clip, AdamW": optax.chain(clip, optax.adamw(SCHEDULE, b2=0.99, weight_decay=0.1)),
        "nanoGPT ports: finite, clip, mask by rank": optax.apply_if_finite(
            optax.chain(clip, optax.adamw(SCHEDULE, weight_decay=0.1, mask=by_rank)), 5
        ),
    }
    return {name: (tx, SCHEDULE) for name, tx in found.items()}


def maxtext() -> Optimizers:
    from maxtext.optimizers.optimizers import get_optimizer

    adam = {"adam_b1": 0.9, "adam_b2": 0.95, "adam_eps": 1e-8, "adam_eps_root": 0, "mu_dtype": None}
    rest = {"adam_weight_decay": 0.1, "adamw_mask": ["bias", "norm"], "skip_step_on_spikes": False}
    cases = ("adamw", []), ("adam_pax", []), ("adamw", ["mlp"])
    found = {}
    for kind, trained in cases:
        config = types.SimpleNamespace(
            opt_type=kind, trainable_parameters_mask=trained, **adam, **rest
        )
        name = f"MaxText: {kind}{', frozen head' if trained else ''}"
        found[name] = get_optimizer(config, SCHEDULE), SCHEDULE
    return found


def levanter() -> Optimizers:
    from levanter.optim.config import AdamConfig, LionConfig

    shared = {"learning_rate": 0.01, "warmup": 2, "default_weight_decay_mask": False}
    configs = {
        "Adam": AdamConfig(**shared),
        "AdamC": AdamConfig(adamc_weight_decay=True, **shared),
        "Lion": LionConfig(**shared),
    }
    return {f"Levanter: {name}": (x.build(10), x.lr_scheduler(10)) for name, x in configs.items()}


def _tree(seed: int) -> Any:
    rng = np.random.default_rng(seed)
    return {k: {x: np.float32(rng.normal(size=s)) for x, s in v.items()} for k, v in SHAPES.items()}


def _updates(tx: Any, head_scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Those of the body and of the head, over eight steps."""
    params, update, body, head = _tree(0), jax.jit(tx.update), [], []
    state = tx.init(params)
    for step in range(1, 9):
        grads = _tree(step)
        grads["lm_head"]["kernel"] *= head_scale
        updates, state = update(grads, state, params)
        head.append(updates.pop("lm_head")["kernel"])
        body += [np.ravel(x) for x in jax.tree.leaves(updates)]
    return np.concatenate(body), np.stack(head)


def _gap(found: np.ndarray, wanted: np.ndarray) -> str:
    if not wanted.any():
        return "NOT ZERO" if found.any() else "Both are zero"
    return f"{np.linalg.norm(found - wanted) / np.linalg.norm(wanted):.0e}"


if __name__ == "__main__":
    build = {"maxtext": maxtext, "levanter": levanter}[sys.argv[1]] if sys.argv[1:] else scripts
    print("| Optimizer | Error of the body's updates | Of the head's decay |\n|---|---|---|")
    for name, (stock, schedule) in build().items():
        pair = hh.with_paced_head(stock, schedule), stock
        body, decay = (
            _gap(*(_updates(tx, scale)[i] for tx in pair)) for i, scale in enumerate((1, 0))
        )
        print(f"| {name} | {body} | {decay} |")
