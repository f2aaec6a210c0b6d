"""`inspect` on published models, against a reading that shares no code with it.

Each model's head is named here by hand. Its diameter comes from all pairs of rows, with NumPy.
"""

import contextlib
import io
import json
import sys

import ml_dtypes  # noqa: F401  (It teaches NumPy bfloat16.)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from benchmarks.harness import table
from hilbert_head import cli

# The head, how many of its rows are tokens, and whether it is tied. None must be refused.
MODELS = {
    "distilbert/distilgpt2": ("transformer.wte.weight", 50257, True),
    "EleutherAI/pythia-70m": ("embed_out.weight", 50277, False),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("model.embed_tokens.weight", 49152, True),
    "google-t5/t5-small": ("shared.weight", 32100, True),
    "google/flan-t5-small": ("lm_head.weight", 32100, False),
    "google-bert/bert-base-cased": ("bert.embeddings.word_embeddings.weight", 28996, True),
    "distilbert/distilbert-base-uncased": (
        "distilbert.embeddings.word_embeddings.weight",
        30522,
        True,
    ),
    "FacebookAI/roberta-base": ("roberta.embeddings.word_embeddings.weight", 50265, True),
    "openai/whisper-tiny": ("model.decoder.embed_tokens.weight", 51865, True),
    "facebook/bart-large-cnn": ("model.decoder.embed_tokens.weight", 50264, True),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": None,
    "facebook/bart-large-mnli": None,
    "sentence-transformers/all-MiniLM-L6-v2": None,
    "timm/resnet18.a1_in1k": None,
}


def _diameter(rows: np.ndarray) -> float:
    """Rows are visited from the outside in, until no pair that is left can be longer."""
    rows = rows.astype(np.float64) - rows.mean(axis=0, dtype=np.float64)
    rows = rows[np.argsort(-np.linalg.norm(rows, axis=1))]
    squares, best = (rows**2).sum(axis=1), 0.0
    for i in range(0, len(rows), 256):
        if 4 * squares[i] < best:
            break
        block = squares[i : i + 256, None] + squares[i:] - 2 * rows[i : i + 256] @ rows[i:].T
        best = max(best, block.max())
    return best**0.5


def _row(model: str) -> list[object]:
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main(["inspect", model, "--json"])
    if status or MODELS[model] is None:
        return [
            model,
            err.getvalue().strip().rpartition("\n")[2],
            bool(status) == (not MODELS[model]),
        ]
    (name, tokens, tied), report = MODELS[model], json.loads(out.getvalue())
    with safe_open(hf_hub_download(model, "model.safetensors"), "numpy") as file:
        wanted = _diameter(file.get_tensor(name)[:tokens])
    found = f"{report['tensor']}, diameter {report['diameter']:.6g} against {wanted:.6g}"
    same = (report["vocab_size"], report["tied"]) == (tokens, tied)
    return [model, found, same and abs(report["diameter"] / wanted - 1) < 1e-5]


if __name__ == "__main__":
    table(["Model", "Found", "Agrees"], map(_row, sys.argv[1:] or MODELS))
