"""Each notebook runs from top to bottom, at a reduced size and offline."""

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path

import nbclient
import nbformat
import pytest
import reference as ref
from safetensors.numpy import save_file

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
each = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def figures(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return sum("image/png" in output.get("data", ()) for output in outputs)


def stand_ins(folder):
    """What the fine-tuning notebook downloads: a tiny GPT-2 in a Hub cache, and some English."""
    repository = folder / "hub/models--distilbert--distilgpt2"
    model, news = repository / "snapshots" / ("0" * 40), folder / "nltk_data/corpora/abc"
    for path in (model, repository / "refs", news):
        path.mkdir(parents=True)
    (repository / "refs/main").write_text(model.name)
    (news / "science.txt").write_text("The rain fell on the plain. " * 20)
    shutil.copy(ROOT / "tests/releases/2/run/tokenizer.json", model)
    config = {"vocab_size": 288, "n_embd": 8, "n_layer": 1, "n_head": 2}
    (model / "config.json").write_text(json.dumps(config))
    layers = {"ln_f": (8,), "h.0.ln_1": (8,), "h.0.ln_2": (8,), "h.0.attn.c_attn": (8, 24)}
    layers |= {"h.0.attn.c_proj": (8, 8), "h.0.mlp.c_fc": (8, 32), "h.0.mlp.c_proj": (32, 8)}
    shapes = {"wte.weight": (288, 8), "wpe.weight": (16, 8)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    save_file({k: ref.gaussian(*shape) for k, shape in shapes.items()}, model / "model.safetensors")


@pytest.mark.slow(but="fine_tuning")
@each
def test_runs_and_draws_the_figures_that_it_was_saved_with(path, tmp_path, monkeypatch):
    for name, value in (("HILBERT_HEAD_QUICK", "1"), ("HF_HUB_OFFLINE", "1")):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    stand_ins(tmp_path)
    notebook = nbformat.read(path, 4)
    saved = figures(notebook)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    assert figures(notebook) == saved > 0


@each
def test_the_first_cell_installs_what_the_reader_names(path, monkeypatch):
    cell = next(x.source for x in nbformat.read(path, 4).cells if x.cell_type == "code")
    commands = []
    monkeypatch.setattr(subprocess, "run", lambda command, **_: commands.append(command[-1]))
    exec(cell, {})
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        exec(cell, {})
    for source in ("git+file:///clone", "/uploads/a.whl"):
        exec(cell.replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
    name = "hilbert-head[cli]" if "hilbert_head.cli" in path.read_text() else "hilbert-head"
    assert commands == [f"{name} @ git+file:///clone", f"{name} @ file:///uploads/a.whl"]
