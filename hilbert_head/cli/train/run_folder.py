"""A run's folder: its config, records, tokenizer and checkpoints. docs/cli.md gives the format."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import jax
import msgspec
import orbax.checkpoint as ocp
from etils import epath
from tokenizers import Tokenizer

from hilbert_head.cli import files, hub
from hilbert_head.cli.files import InputError, is_remote, read_object, read_text, write_whole
from hilbert_head.cli.train import config as configs
from hilbert_head.cli.train import hosts, lock
from hilbert_head.cli.train.config import Config
from hilbert_head.cli.train.data import Corpus, bucket
from hilbert_head.cli.train.step import State

FORMAT = 1
Record = dict[str, float]
_RECORD_KEYS = {"step", "val_loss", "step_diameter", "closest_pair", "hilbert_rms"}
_FILES = {"config.json", "run.json", "tokenizer.json", "metrics.jsonl", "compare.json"}

# These say how and where a run is computed, and may change when it resumes. The data is compared
# by its fingerprint, so that it can move.
_FREE = (
    "out", "mesh", "hosts", "accumulate", "loss_tokens", "model.remat", "checkpoint_every",
    "eval_every", "data", "validation_data", "tokenizer", "text_column", "end_token",
)  # fmt: skip


def locate(out: str) -> epath.Path:
    if is_remote(out) and not out.startswith("gs://"):
        raise InputError(f"Cannot write to {out}. Give a local folder or a gs:// URL as --out.")
    path = epath.Path(out if is_remote(out) else Path(out).expanduser())
    try:
        is_file = path.exists() and not path.is_dir()
    except Exception as error:  # A bucket's client and its credentials raise many kinds.
        raise InputError(
            f"Cannot reach {out} ({type(error).__name__}: {error}). Check it and your access, and "
            "for a bucket that gcsfs is installed."
        ) from error
    if is_file:
        raise InputError(f"{path} is a file. Give a folder as --out.")
    return path


def stored(folder: epath.Path, name: str) -> Path | None:
    """One of a run's small files, on the local disk."""
    if not (file := folder / name).exists():
        return None
    return bucket.mirror(str(file)) if is_remote(file) else Path(file)


def read_records(folder: epath.Path) -> list[Record]:
    file, records = stored(folder, "metrics.jsonl"), []
    for number, line in enumerate(read_text(file, 1024).splitlines() if file else [], 1):
        try:
            records.append(msgspec.convert(json.loads(line), Record))
            if missing := _RECORD_KEYS - set(records[-1]):
                raise ValueError(f"no {min(missing)}")
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(f"{file}, line {number}, is damaged. Delete that line.") from error
        records[-1] = json.loads(line)  # With its integers.
    return records


def _shown(folder: epath.Path) -> list[epath.Path]:
    return [path for path in files.children(folder) if not path.name.startswith(".")]


def _holds_work(folder: epath.Path) -> bool:
    """Whether it has a checkpoint, a finished run, or a file that no run wrote."""
    for path in _shown(folder):
        if path.name == "checkpoints":
            if any(step.name.isdigit() for step in _shown(path)):
                return True
        elif (
            _holds_work(path)
            if path.name in get_args(configs.HeadName)
            else path.name not in _FILES
        ):
            return True
    if not stored(folder, "run.json"):  # A run writes that first, so these are somebody else's.
        return any(path.name in _FILES - {"compare.json"} for path in _shown(folder))
    config, records = stored(folder, "config.json"), read_records(folder)
    return bool(config and records and records[-1]["step"] == configs.load(config).steps)


def choose(config: Config, *, resume: bool) -> epath.Path:
    """The folder to write to, which holds nothing worth keeping unless the run resumes."""
    if config.out is None and (resume or jax.process_count() > 1):
        raise InputError("Resumed and multi-host runs need a folder. Give it with --out.")
    with hosts.together():
        path = locate(config.out or time.strftime("runs/%Y%m%d-%H%M%S"))
        if not resume and _holds_work(path):
            raise InputError(
                f"{path} is not empty. Continue it with --resume, or give another --out."
            )
    return path


def own_tokenizer(folder: epath.Path) -> Tokenizer | None:
    """That of a run with work to keep, or of a comparison's first such run."""
    for run in (folder, *(folder / head for head in get_args(configs.HeadName))):
        if stored(run, "run.json") and _holds_work(run) and (file := stored(run, "tokenizer.json")):
            return hub.read_tokenizer(file)
    return None


def fixed_settings(config: Config) -> dict[str, Any]:
    """Those that a resumed run must keep. Other heads' sections are not among them."""
    free = {*_FREE, *get_args(configs.HeadName)} - {config.head}
    return {k: x for k, x in configs.flatten(config) if not free & {k, k.partition(".")[0]}}


def _check_same_run(path: epath.Path, config: Config, facts: dict[str, Any]) -> None:
    if not (settings := stored(path, "config.json")):
        raise InputError(f"{path} holds files but no run. Give another --out.")
    old_facts = read_object(file) if (file := stored(path, "run.json")) else facts
    if not isinstance(old_facts.get("format"), int) or "data" not in old_facts:
        raise InputError(f"{file} is damaged. Delete it to resume without a check of the data.")
    if old_facts["format"] > FORMAT:
        raise InputError(f"{path} was written by a newer hilbert_head. Upgrade to resume.")
    old = dict(configs.flatten(configs.load(settings)))
    for key, value in fixed_settings(config).items():
        if value != old[key]:
            raise InputError(
                f"{path} ran with {key} = {old[key]}, not {value}. Resume with its own settings, "
                "or give another --out."
            )
    if old_facts["data"] != facts["data"]:
        raise InputError(f"{path} ran on other data. Restore it, or give another --out.")


class RunFolder(contextlib.ExitStack):
    """Only process 0 holds the lock and writes the small files. Every write is atomic."""

    def __init__(self, path: epath.Path, config: Config, corpus: Corpus) -> None:
        super().__init__()
        self.path = path
        with contextlib.ExitStack() as stack:
            with hosts.together():
                if jax.process_index() == 0:
                    path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(lock.hold(path))
                    self._start(config, corpus)
            folder = files.absolute(path) / "checkpoints"
            options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
            self._checkpoints = ocp.CheckpointManager(folder, options=options)
            stack.callback(self._finish)
            self.step: int = self._checkpoints.latest_step() or 0
            self.records = [record for record in read_records(path) if record["step"] <= self.step]
            self.push(stack.pop_all())

    def _start(self, config: Config, corpus: Corpus) -> None:
        facts = {"format": FORMAT, "vocab_size": corpus.vocab_size, "data": corpus.fingerprint()}
        if _holds_work(self.path):
            _check_same_run(self.path, config, facts)
        else:
            for name in ("metrics.jsonl", "tokenizer.json"):
                (self.path / name).unlink(missing_ok=True)
        self._write("run.json", json.dumps(facts) + "\n")
        self._write("config.json", msgspec.json.format(msgspec.json.encode(config)).decode() + "\n")
        if is_remote(self.path):  # There an emptied folder vanishes under Orbax.
            self._write("checkpoints/.keep", "")
        if corpus.tokenizer:
            self._write("tokenizer.json", corpus.tokenizer.to_str())

    def _write(self, name: str, text: str) -> None:
        if jax.process_index() == 0:
            write_whole(self.path / name, text.encode())

    def add(self, record: Record) -> None:
        self.records.append(record)
        self._write("metrics.jsonl", "".join(json.dumps(r) + "\n" for r in self.records))

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds, and a step late.
            raise InputError(
                f"Cannot save a checkpoint in {self.path} ({error!s:.200}). Earlier ones are "
                "kept. Free some space, and use --resume."
            ) from error

    def save(self, step: int, state: State) -> None:
        items = {name: ocp.args.StandardSave(tree) for name, tree in state._asdict().items()}
        with self._saving():
            self._checkpoints.save(step, args=ocp.args.Composite(**items), force=True)
        self.step = step

    def _finish(self) -> None:
        with self._saving():
            self._checkpoints.close()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise InputError(
                f"Cannot read {self.path}/checkpoints/{self.step} ({type(error).__name__}). Move "
                "it away to use the one before."
            ) from error

    def optimizer_groups(self) -> list[str]:
        """Those of the outermost `optax.partition` in the last checkpoint."""
        folder = self._checkpoints.directory / str(self.step) / "optimizer"
        with self._reading():
            return list(ocp.StandardCheckpointHandler().metadata(folder).tree[1]["inner_states"])

    def restore(self, abstract: State) -> State:
        items = {name: ocp.args.StandardRestore(tree) for name, tree in abstract._asdict().items()}
        with self._reading():
            found = self._checkpoints.restore(self.step, args=ocp.args.Composite(**items))
        return State(found["params"], found["optimizer"])
