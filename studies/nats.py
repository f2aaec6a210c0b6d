"""python -m studies.nats

Checks the bound in nats on pretrained models. Only the head is trained, for a few steps, and the
change of every log-odds is measured in float64 on each step's own batch.
"""

import copy
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
import torch
import transformers

import hilbert_head as hh
from benchmarks.harness import table
from studies.fine_tuning import texts

# The name of each model's final norm.
MODELS = {
    "EleutherAI/pythia-70m": "final_layer_norm",
    "distilbert/distilgpt2": "ln_f",
    "HuggingFaceTB/SmolLM2-135M": "norm",
}
LEARNING_RATE, BUDGET, STEPS = 2e-5, 0.01, 5


def _numpy(x: torch.Tensor | None) -> np.ndarray | None:
    return None if x is None else x.detach().float().numpy()


def _largest_change(logits: torch.Tensor) -> float:
    return (logits.amax(-1) - logits.amin(-1)).max().item()


def _train(model: Any, tx: optax.GradientTransformation, batches: np.ndarray) -> np.ndarray:
    """The most that a step moved any log-odds through the head alone, and in all."""
    model = copy.deepcopy(model).requires_grad_(False)
    head, found = model.get_output_embeddings().weight.requires_grad_(), []
    state = tx.init(_numpy(head))
    for tokens in torch.tensor(batches):
        hidden = model.base_model(tokens[:, :-1]).last_hidden_state.flatten(0, 1)
        logits = hidden @ head.T
        loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
        update, state = jax.jit(tx.update)(_numpy(torch.autograd.grad(loss, head)[0]), state)
        with torch.no_grad():
            update = torch.tensor(np.array(update))
            head += update
            after = model.base_model(tokens[:, :-1]).last_hidden_state.flatten(0, 1) @ head.T
            changes = hidden @ update.double().T, after - logits
            found.append(list(map(_largest_change, changes)))
    return np.max(found, axis=0)


def _rows(name: str) -> Iterator[list[object]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    norm = getattr(model.base_model, MODELS[name])
    hidden_norm = hh.hidden_norm_bound(_numpy(norm.weight), _numpy(getattr(norm, "bias", None)))
    batches = texts.load("News", name, 64).batches(0, STEPS, 2)
    limit = hh.limit_diameter(BUDGET / hidden_norm, vocab_axis=0)
    unit = hidden_norm * 2 * len(norm.weight) ** 0.5 * LEARNING_RATE  # The bound at a clip of 1.
    optimizers = {
        "lean": (hh.lean(LEARNING_RATE, vocab_axis=0), 8 * unit),
        "paced": (hh.paced(LEARNING_RATE, vocab_axis=0), unit),
        "Adam": (optax.adam(LEARNING_RATE), None),
        "Adam, limited": (optax.chain(optax.adam(LEARNING_RATE), limit), BUDGET),
    }
    for title, (tx, bound) in optimizers.items():
        nats = _train(model, tx, batches)
        figures = ["" if x is None else f"{x:.3g}" for x in (hidden_norm, bound, *nats)]
        yield [name, "tied" if tied else "untied", title, *figures]


if __name__ == "__main__":
    columns = ["Model", "Head", "Optimizer", "H", "Bound, nats", "Moved by the head"]
    columns += ["Moved in all"]
    table(columns, (row for name in MODELS for row in _rows(name)))
