"""What a cluster asks of the trainer: slices, Slurm, buckets, full disks and restarts."""

import dataclasses
import itertools
import json
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import freeze
import fsspec
import jax
import numpy as np
import pytest
from etils import epath

from hilbert_head import cli
from hilbert_head.cli.audit import stores
from hilbert_head.cli.files import InputError
from hilbert_head.cli.train import config, hosts, lock, loop, mesh
from hilbert_head.cli.train.run_folder import RunFolder

TINY = "--steps 2 --eval-batches 1 --context 8 --batch-size 2 --vocab-size 300 --mesh.data 1"
TINY = f"{TINY} --model.layers 1 --model.width 8 --model.head-width 8 --head adamw".split()
IDS = (np.arange(2000) * 7 % 300).astype("<u2")


@pytest.fixture
def tiny():
    IDS.tofile("tokens.bin")
    return [*TINY, "--data", "tokens.bin", "--out", "run"]


@dataclasses.dataclass(frozen=True)
class Gpu:
    id: int
    slice_index: int
    platform = device_kind = "gpu"


@pytest.mark.parametrize("shape", [(4, 4, 2), (2, 8, 2), (1, 4, 8)])
def test_only_the_earliest_axes_cross_between_nodes(shape):
    grid = mesh._arrange(shape, [Gpu(i, i % 4) for i in range(32)])
    nodes = np.vectorize(lambda gpu: gpu.slice_index)(grid)
    assert grid.shape == shape
    assert len(set(grid.flat)) == 32
    assert (nodes == nodes[..., :1]).all()
    assert len(set(nodes[:, 0, 0])) == shape[0]


@pytest.mark.parametrize(
    ("tasks", "visible", "devices"),
    [(2, "0,1,2,3", [0, 1, 2, 3]), (8, "0,1,2,3", [2]), (8, "3", [0])],
)
@pytest.mark.parametrize("how", [{"detect": True}, {"coordinator": "127.0.0.1:1", "count": 2}])
def test_a_slurm_task_takes_the_gpus_that_are_its_own(monkeypatch, tasks, visible, devices, how):
    monkeypatch.setenv("SLURM_NTASKS", str(tasks))
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    monkeypatch.setenv("SLURM_LOCALID", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with mock.patch.object(jax.distributed, "initialize", autospec=True) as initialize:
        hosts.join(config.Hosts(**how))
    args, keywords = initialize.call_args
    assert devices == (args[3] if args else keywords["local_device_ids"])


@pytest.fixture
def bucket(monkeypatch):
    """gs:// in memory. Checkpoints go by another client, which this does not replace."""

    class Fake(fsspec.get_filesystem_class("memory")):
        store, pseudo_dirs, cachable = {}, [""], False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs:/"))

        def listdir(self, path, detail=False):
            # The Cloud Console made these two, and gcsfs lists each one's marker object inside it.
            marker = [path] * (path in ("gs://bucket/set", "gs://bucket/run"))
            return [x.removeprefix("/") for x in (*marker, *self.ls(path, detail=False))]

        def info(self, path, **_):
            found = super().info(path)
            return found | {"mtime": found.get("created")}

    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(type(epath.backend.fsspec_backend), "fs", lambda *_: Fake())
    return epath.Path("gs://bucket")


def test_shards_and_a_run_in_a_bucket(bucket, refusal):
    (bucket / "set/a.bin").write_bytes(IDS.tobytes())
    (bucket / "run").mkdir()
    command = ["train", *TINY, "--data", "gs://bucket/set", "--out", "gs://bucket/run"]
    assert cli.main([*command, "--checkpoint-every", "0"]) == 0
    assert json.loads((bucket / "run/metrics.jsonl").read_text())["step"] == 2
    assert (bucket / "run/checkpoints").exists()
    assert "not empty" in refusal(*command)
    (bucket / "set/a.bin").write_bytes(IDS[1:].tobytes())
    assert "other data" in refusal("train", "--out", "gs://bucket/run", "--resume")


def test_a_bucket_is_leased_until_its_run_ends_or_falls_silent(bucket):
    with lock.hold(bucket), pytest.raises(InputError, match="in use"), lock.hold(bucket):
        pass
    assert not (bucket / ".lock").exists()
    (bucket / ".lock").write_text("0")
    with lock.hold(bucket):
        assert float((bucket / ".lock").read_text()) > 0


def test_a_lease_outlives_an_error_of_the_buckets_client(bucket, monkeypatch):
    writes, renewed = itertools.count(), threading.Event()

    def write_bytes(*_):
        if (write := next(writes)) == 1:
            raise Exception("429")  # gcsfs's HttpError has no narrower base.
        if write == 2:
            renewed.set()

    monkeypatch.setattr(lock, "_RENEWAL", 0.001)
    monkeypatch.setattr(type(bucket), "write_bytes", write_bytes)
    with lock.hold(bucket):
        assert renewed.wait(30)


def test_an_unfinished_step_in_a_bucket_is_not_inspected(bucket):
    for name in ("5/params/_METADATA", "10/params/_METADATA"):
        (bucket / "checkpoints" / name).write_text("{}")
    for name in ("5", "5/params"):
        (bucket / "checkpoints" / name / "commit_success.txt").write_text("")
    assert stores.orbax_trees(bucket) == [bucket / "checkpoints/5/params"]
    for name in ("10", "10/params"):
        assert not stores.orbax_trees(bucket / "checkpoints" / name)


def terminate_before(monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x: signal.raise_signal(signal.SIGTERM) or original(*x))


def test_sigterm_during_a_heads_last_save_stops_a_comparison(tiny, monkeypatch):
    terminate_before(monkeypatch, RunFolder, "save")
    assert cli.main(["compare", *tiny, "--heads", "adamw", "rownorm"]) == 143
    assert Path("run/adamw/checkpoints/2").is_dir() and not Path("run/rownorm").exists()


def test_after_sigterm_the_step_is_saved_before_it_is_validated(tiny, monkeypatch):
    terminate_before(monkeypatch, loop, "read_batch")
    monkeypatch.setattr(loop, "_measure", mock.Mock(side_effect=KeyboardInterrupt))
    assert cli.main(["train", *tiny, "--eval-every", "1"]) == 130
    assert Path("run/checkpoints/1").is_dir()


@pytest.mark.parametrize("command", ["train", "compare"])
def test_resume_does_not_start_the_default_run_in_place_of_a_lost_one(command, refusal):
    flags = "--out", "run", "--resume", "--mesh.fsdp", 2
    assert "Repeat the command" in refusal(command, *flags)


def test_a_dependency_that_fails_to_import_is_named(monkeypatch, refusal):
    error = AttributeError("module 'jax' has no attribute 'x'")
    monkeypatch.setattr(cli, "importlib", mock.Mock(**{"import_module.side_effect": error}))
    assert re.search(r"does not fit.*'jax' has no.*pip install", refusal("train"))


def test_a_failed_start_blocks_nothing_and_damage_is_named(tiny, refusal):
    assert "No step was saved" in refusal("train", *tiny, "--adamw.learning-rate", "1e38")
    assert cli.main(["train", *tiny]) == 0
    for name in ("metrics.jsonl", "run.json", "config.json"):
        whole = (file := Path("run", name)).read_bytes()
        for damaged in (whole[:-20], b"[1]"):
            file.write_bytes(damaged)
            assert name in refusal("train", "--out", "run", "--resume")
        file.write_bytes(whole)


def test_a_users_own_config_is_not_taken_for_a_failed_start(tiny, refusal):
    Path("run").mkdir()
    Path("run/config.json").write_text("{}")
    assert "not empty" in refusal("train", *tiny)


def test_a_comparison_resumes_with_its_own_heads(tiny):
    assert cli.main(["compare", *tiny, "--heads", "adamw"]) == 0
    for _ in range(2):  # The second time as release 1 left it.
        assert cli.main(["compare", "--out", "run", "--resume"]) == 0
        assert [path.name for path in Path("run").iterdir() if path.is_dir()] == ["adamw"]
        Path("run/compare.json").unlink()


@pytest.mark.slow
def test_a_comparison_that_release_1_left_unfinished_goes_on_with_its_four_heads(tiny):
    assert cli.main(["compare", *tiny, "--heads", "hilbert", "rownorm", "adamw"]) == 0
    for name in ("compare.json", "table.md"):
        Path("run", name).unlink()
    assert cli.main(["compare", "--out", "run", "--resume"]) == 0
    folders = {path.name for path in Path("run").iterdir() if path.is_dir()}
    assert folders == {"hilbert", "rownorm", "adamw", "muon"}


def test_a_run_too_large_for_memory_is_refused_before_it_starts(tiny, refusal):
    assert "GiB of memory" in refusal("train", *tiny, "--model.width", 2**20)
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(tiny):
    tiny = [*tiny, "--checkpoint-every", "1"]
    assert cli.main(["train", *tiny]) == 0
    shutil.rmtree("run/checkpoints/2")
    script = (
        "import resource, sys; from hilbert_head import cli; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)); sys.exit(cli.main())"
    )
    command = ["train", *tiny, "--resume"]
    # Without -B, the limit would also truncate the .pyc files that imports write, and Python
    # would then fail to import those modules in every later process.
    python = [sys.executable, "-B", "-c", script]
    done = subprocess.run([*python, *command], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("hilbert-head: Cannot save"), done.stderr
    assert "Traceback" not in done.stderr
    assert cli.main(command) == 0
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["1", "2"]


def test_a_run_of_release_1_on_data_that_it_misread_is_refused(refusal):
    shutil.copytree(freeze.RELEASES[0], ".", dirs_exist_ok=True)
    Path("corpus.json").write_text(json.dumps([{"text": Path("corpus.txt").read_text()[9:]}]))
    message = refusal("train", "--out", "run", "--resume", "--data", "corpus.json")
    assert "ran on other data" in message
    assert config.load("run/config.json").data == ("corpus.txt",)
