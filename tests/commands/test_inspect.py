import json
import pickle
import subprocess
import sys
import types
from pathlib import Path

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import reference as ref
from huggingface_hub import errors
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

from hilbert_head import cli

HEAD = ref.gaussian(1100, 24) + 1
HEAD[7] = HEAD[1050] + 1e-4
TABLE = {"model.embed_tokens.weight": ref.gaussian(1100, 24, seed=1)}
BODY = {"model.layers.0.mlp.up_proj.weight": ref.gaussian(96, 24)}


@pytest.fixture
def inspect(capsys):
    def run(*args):
        assert cli.main(["inspect", *args]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in args else out

    return run


def test_a_safetensors_file(inspect):
    save_file(TABLE | BODY | {"lm_head.weight": HEAD}, "model.safetensors")
    vocabulary = {f"t{i}": i for i in range(1100) if i != 7} | {"\x1b[31m\n": 7}
    Tokenizer(models.WordLevel(vocabulary)).save("tokenizer.json")
    report = inspect("model.safetensors", "--json", "--plot", "head.png")
    assert (report["tensor"], report["tied"]) == ("lm_head.weight", False)
    assert report["diameter"] == pytest.approx(ref.diameter(HEAD), rel=1e-5)
    assert report["closest"]["distance"] == pytest.approx(ref.closest(HEAD), rel=1e-3)
    assert {token["id"] for token in report["near_duplicates"]["tokens"]} == {7, 1050}
    assert report["common_row_share"] == pytest.approx(
        1 - (ref.centre(HEAD) ** 2).sum() / (HEAD**2).sum(), rel=1e-5
    )
    assert Path("head.png").read_bytes().startswith(b"\x89PNG")
    assert r"between 7 '\x1b[31m\n' and 1050 't1050'" in inspect(".")


def test_sharded_bfloat16(inspect, refusal):
    head = HEAD.astype(jnp.bfloat16)
    shards = {
        "1.safetensors": TABLE,
        "2.safetensors": BODY,
        "3.safetensors": {"lm_head.weight": head},
    }
    for name, tensors in shards.items():
        save_file(tensors, name)
    places = {tensor: name for name, tensors in shards.items() for tensor in tensors}
    Path("model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert inspect(".", "--json")["diameter"] == pytest.approx(ref.diameter(head), rel=1e-5)
    assert inspect(".", "--json", "--tensor", "up_proj", "--vocab-axis", "1")["vocab_size"] == 24
    Path("3.safetensors").unlink()
    assert "lacks the shard 3.safetensors" in refusal("inspect", ".")


@pytest.mark.parametrize("copy", [{}, {"lm_head.weight": TABLE["model.embed_tokens.weight"]}])
def test_a_tied_table(inspect, copy):
    save_file(TABLE | BODY | copy, "a.safetensors")
    assert "tied" in inspect("a.safetensors")
    assert inspect("a.safetensors", "--json", "--tensor", "embed_tokens")["tied"]


def test_two_checkpoints(inspect):
    later = HEAD + 5
    later[33, 0] += 2
    np.save("a.npy", HEAD.T)
    np.save("b.npy", later.T)
    report = inspect("a.npy", "b.npy", "--vocab-axis", "1", "--json")
    assert report["diameter"] == pytest.approx(2, rel=1e-4)
    assert report["moved_most"][0]["id"] == 33
    assert "Diameter         0\n" in inspect(
        "a.npy", "a.npy", "--vocab-axis", "1", "--plot", "a.png"
    )


def test_refusals(refusal):
    save_file(BODY, "headless.safetensors")
    save_file({"lm_head.weight": HEAD.astype(np.int8)}, "quantised.safetensors")
    Path("cut.safetensors").write_bytes(Path("headless.safetensors").read_bytes()[:-9])
    Path("pickled").mkdir()
    Path("pickled/pytorch_model.bin").write_bytes(pickle.dumps(HEAD))
    arrays = {
        "wide": HEAD.T,
        "vector": HEAD[0],
        "nan": HEAD * np.nan,
        "object": HEAD.astype(object),
        "ok": HEAD,
        "short": HEAD[:99],
    }
    for name, array in arrays.items():
        np.save(name, array)
    for args, message in {
        "missing.safetensors": "does not exist",
        "./no/such": "does not exist",
        "headless.safetensors": "Found no head",
        "headless.safetensors --tensor nope": "up_proj.weight' (96, 24)",
        "quantised.safetensors": "quantised",
        "cut.safetensors": "not a whole safetensors file",
        "pickled": "are not read",
        "pickled/pytorch_model.bin": "are not read",
        "wide.npy": "--vocab-axis",
        "vector.npy": "rank 2",
        "nan.npy": "not finite",
        "object.npy": "not a plain .npy",
        "ok.npy short.npy": "one model",
    }.items():
        assert message in refusal("inspect", *args.split())


def test_the_library_loads_no_extra_and_the_command_says_what_to_install():
    script = """
import sys
sys.modules.update(dict.fromkeys(["flax", "orbax", "tyro", "msgspec", "tokenizers", "matplotlib"]))
from hilbert_head import cli
sys.exit(cli.main(["compare"]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("run pip install '.[cli]'.\n")


@pytest.mark.parametrize("status", [404, 503])
def test_a_hub_mirror_that_lacks_a_file_is_not_offline(status, monkeypatch, capsys):
    save_file({"lm_head.weight": HEAD}, "served")

    def download(_, name, revision):
        if name == "model.safetensors":
            return "served"
        response = types.SimpleNamespace(status_code=status, headers={}, request=None)
        cause = errors.HfHubHTTPError("refused", response=response)
        raise errors.LocalEntryNotFoundError("not cached") from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert cli.main(["inspect", "owner/model", "--json"]) == (status != 404)
    printed = capsys.readouterr()
    assert "diameter" in printed.out if status == 404 else "did not serve it" in printed.err


def test_names_are_escaped_in_the_plot_and_in_notes(capsys):
    Path("m\x1b[31m").mkdir()
    tensors = BODY | {"\x1b[31m.embed_tokens.weight": HEAD}
    save_file(tensors, "m\x1b[31m/model.safetensors")
    assert cli.main(["inspect", "m\x1b[31m", "--plot", "head.svg"]) == 0
    out, notes = capsys.readouterr()
    assert r"m\x1b[31m is tied" in notes
    assert "\x1b" not in out + notes + Path("head.svg").read_text()


def test_of_a_folder_of_safetensors_steps_the_last_is_taken(inspect):
    for step in (500, 1000):
        Path(f"out/checkpoint-{step}").mkdir(parents=True)
        tensors = TABLE | {"lm_head.weight": HEAD * step}
        save_file(tensors, f"out/checkpoint-{step}/model.safetensors")
    assert inspect("out", "--json")["diameter"] == pytest.approx(1000 * ref.diameter(HEAD), 1e-4)


def test_float64_heads_are_subtracted_before_they_are_rounded(inspect):
    change = ref.wide(ref.gaussian(1100, 24, seed=2))
    np.save("a.npy", ref.wide(HEAD))
    np.save("b.npy", HEAD + 1e-9 * change)
    found = inspect("a.npy", "b.npy", "--json")["diameter"]
    assert found / 1e-9 == pytest.approx(ref.diameter(change), rel=1e-4)


@pytest.mark.parametrize("name", ["model.weights.h5", "model.keras"])
def test_a_keras_file_is_not_called_damaged(name, refusal):
    Path(name).write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99))
    for source in (name, "."):
        message = refusal("inspect", source)
        assert "Keras files" in message and "again" not in message
