"""One fine-tuning run, of a PyTorch model from Transformers with a head optimizer from JAX.

The two share the head's gradient and update through DLPack, on a CPU or a GPU.
"""

import copy
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

from benchmarks.finetune import heads, protocol, texts
from benchmarks.finetune.protocol import Run, Setting

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_EVAL_SEQUENCES = {"cpu": 8, "cuda": 64}[DEVICE]


@functools.cache
def _pretrained(name: str) -> torch.nn.Module:
    """It stays in evaluation mode, which turns dropout off."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model, tokens = model.to(DEVICE), torch.arange(100, 164, device=DEVICE)[None]
    with torch.no_grad():
        own, ours = model(tokens, labels=tokens).loss, _losses(model, tokens)[0].mean()
    if abs(own - ours) > 0.01:
        raise SystemExit(f"{name}'s logits are not just its hidden states times its head.")
    torch.backends.cuda.matmul.allow_tf32 = True
    return model


def _losses(model: Any, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's loss, and the hidden state that predicted it."""
    head = model.get_output_embeddings().weight
    hidden = model.base_model(tokens[:, :-1], use_cache=False).last_hidden_state.flatten(0, 1)
    if DEVICE == "cuda":
        # These models' logits share a large offset, which would use up TF32's precision. Removing
        # the mean row removes it, and changes neither the softmax nor any gradient.
        head = head - head.detach().mean(0)
    logits, targets = hidden @ head.T, tokens[:, 1:].flatten()
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return losses, hidden


@torch.no_grad()
def _evaluate(model: Any, sequences: np.ndarray) -> np.ndarray:
    batches = torch.tensor(sequences, device=DEVICE).split(_EVAL_SEQUENCES)
    return torch.cat([_losses(model, x)[0] for x in batches]).double().cpu().numpy()


@functools.cache
def _before(setting: Setting, text: str, half: int) -> tuple[np.ndarray, np.ndarray]:
    """Held-out sequences, and the pretrained model's loss on each of their tokens."""
    sequences = texts.load(text, setting.model, setting.context).sample(half, setting.eval_tokens)
    return sequences, _evaluate(_pretrained(setting.model), sequences)


def _schedule(step: int, steps: int) -> float:
    """A linear warm-up over a tenth of the run, and then a cosine down to a tenth of the peak."""
    warmup = steps // 10
    if step < warmup:
        return (step + 1) / (warmup + 1)
    return 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (steps - warmup))


def _shared(x: torch.Tensor) -> jax.Array:
    return jnp.from_dlpack(x.detach().float())


def _train(model: Any, batches: np.ndarray, run: Run) -> dict[str, float]:
    head = model.get_output_embeddings().weight
    tied = head is model.get_input_embeddings().weight
    others = [x for x in model.parameters() if x is not head]
    body = torch.optim.AdamW(others, weight_decay=1e-4, fused=True)  # Optax's defaults.
    options = dict(run.options)
    state = heads.build(run.head, 0.0, tied, head.shape[1], options).init(_shared(head))
    reaches = []
    for step, batch in enumerate(torch.tensor(batches, device=DEVICE)):
        losses, hidden = _losses(model, batch)
        model.zero_grad()
        losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        body.param_groups[0]["lr"] = lr = protocol.LEARNING_RATE * _schedule(step, len(batches))
        body.step()
        arrays = _shared(head.grad), state, _shared(head)
        update, state = heads.update(run.head, tied, options, run.factor * lr, *arrays)
        if run.seed != protocol.TUNING_SEED:
            reaches.append(heads.reach(update, _shared(hidden)))
        # PyTorch may reuse the gradient's memory next, and JAX the update's after that.
        jax.block_until_ready((update, state, reaches[-1:]))
        head.data += torch.from_dlpack(update)
    found = {"state": sum(x.nbytes for x in jax.tree.leaves(state)) / (2 * head.nbytes)}
    if reaches:
        found["diameter"], found["log_odds"] = np.max(jax.device_get(reaches), 0).tolist()
    return found


def fine_tune(setting: Setting, run: Run) -> dict[str, Any]:
    """The new loss, and the rise of the old: on all tokens, and on those in no training batch."""
    model, half = copy.deepcopy(_pretrained(setting.model)), int(run.seed != protocol.TUNING_SEED)
    text = texts.load(setting.text, setting.model, setting.context)
    batches = text.batches(run.seed, setting.steps, setting.sequences)
    found = _train(model, batches, run)
    new, new_before = _before(setting, setting.text, half)
    old, old_before = _before(setting, protocol.OLD_TEXT, half)
    forgotten = _evaluate(model, old) - old_before
    found |= {
        "loss": _evaluate(model, new).mean(),
        "loss_before": new_before.mean(),
        "forgetting": forgotten.mean(),
        "absent": forgotten[~np.isin(old[:, 1:].ravel(), batches)].mean(),
    }
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    return {key: float(f"{x:.6g}") for key, x in found.items()} | {"device": device}
