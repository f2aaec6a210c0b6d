"""`hilbert-head train` and `hilbert-head compare`."""

import argparse
import contextlib
import dataclasses
import json
from typing import Annotated, Any, get_args

import jax
import tyro
from etils import epath
from msgspec.structs import replace

from hilbert_head.cli.files import InputError, read_object, write_whole
from hilbert_head.cli.train import config as configs
from hilbert_head.cli.train import data, hosts, lock, loop, report, run_folder
from hilbert_head.cli.train.config import Config, HeadName
from hilbert_head.cli.train.run_folder import fixed_settings


@dataclasses.dataclass(frozen=True)
class Train:
    """Trains a decoder with Muon on the body and the chosen optimizer on the head."""

    settings: Annotated[Config, tyro.conf.arg(name="")]
    config: str | None = None
    """A TOML or YAML file, or a shipped config's name. Flags override it."""
    resume: bool = False
    """Continue the run in --out, with its own settings, from its last checkpoint."""


@dataclasses.dataclass(frozen=True)
class Compare(Train):
    """Trains each head on the same seed and batches, then prints a table and draws a figure."""

    heads: tuple[HeadName, ...] | None = None
    """By default all of them, or those of the comparison that resumes."""


def _parse(kind: Any, name: str, args: list[str], **defaults: Any) -> tuple[Any, Config]:
    """Flags override --config, or else a resumed run's config, or else the defaults."""
    early = argparse.ArgumentParser(f"hilbert-head {name}", add_help=False, allow_abbrev=False)
    early.add_argument("--config")
    early.add_argument("--out")
    early.add_argument("--resume", action="store_true")
    known, _ = early.parse_known_args(args)
    source = known.config
    if source is None and known.resume and known.out:
        out = run_folder.locate(known.out)
        runs = [out] if kind is Train else [out / head for head in get_args(HeadName)]
        source = next(filter(None, (run_folder.stored(run, "config.json") for run in runs)), None)
    base = configs.load(source, **defaults) if source else Config()
    if not known.config:  # The stored addresses and rank were those of the old job's first host.
        base = replace(base, hosts=configs.Hosts())
    command = tyro.cli(kind, prog=f"hilbert-head {name}", args=args, default=kind(base))
    if "--data" in args and not command.settings.data:
        raise InputError("--data names no path. Give files or folders, or leave it out.")
    config = configs.build(command.settings, "the flags")
    configs.check_consistent(config)
    described = config.data or fixed_settings(config) != fixed_settings(Config())
    if known.resume and known.out and not (source or described):
        raise InputError(f"{known.out} holds no run to resume. Repeat the command that began it.")
    return command, config


def train(args: list[str]) -> None:
    command, config = _parse(Train, "train", args)
    out = run_folder.locate(config.out) if command.resume and config.out else None
    if out and (stored := run_folder.stored(out, "config.json")):
        # A job restarts by repeating its command. If that names no head, the run's own is meant.
        command, config = _parse(Train, "train", args, head=configs.load(stored).head)
    result = loop.train(config, resume=command.resume)
    if jax.process_index() == 0:
        print(report.table(config, {config.head: result.records}))
        print(f"\nSaved in {result.path}")


def _heads(command: Compare, path: epath.Path) -> list[HeadName]:
    """Those that --heads names, or else a resumed comparison's own, or else all."""
    every = list(get_args(HeadName))
    if command.heads is not None:
        heads: Any = list(dict.fromkeys(command.heads))
    elif not command.resume:
        heads = every
    elif file := run_folder.stored(path, "compare.json"):
        heads = read_object(file).get("heads")
        if not isinstance(heads, list) or not all(head in every for head in heads):
            raise InputError(f"{file} is damaged. Name the heads with --heads.")
    else:  # Release 1 kept no list, and by default ran these, in this order.
        usual = ["hilbert", "rownorm", "adamw", "muon"]
        begun = [head for head in every if (path / head).exists()]
        cut_short = begun == usual[: len(begun)] and not (path / "table.md").exists()
        heads = usual if begun and cut_short else begun or every
    if not heads:
        raise InputError(f"--heads names none. Choose from {', '.join(every)}.")
    return heads


def compare(args: list[str]) -> None:
    command, config = _parse(Compare, "compare", args)
    hosts.join(config.hosts)
    path = run_folder.choose(config, resume=command.resume)
    heads = _heads(command, path)
    settings = [replace(config, head=head, out=str(path / head)) for head in heads]
    for run in settings:
        configs.check_consistent(run)
    corpus, first = data.load(config, run_folder.own_tokenizer(path)), jax.process_index() == 0
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if first:
                path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock.hold(path))
                write_whole(path / "compare.json", json.dumps({"heads": heads}).encode())
        runs: dict[str, list[run_folder.Record]] = {
            x.head: loop.train(x, resume=command.resume, corpus=corpus).records for x in settings
        }
        if first:
            table = report.table(config, runs)
            write_whole(path / "table.md", f"{table}\n".encode())
            write_whole(path / "compare.png", report.figure(runs))
            print(f"{table}\n\nGeometry is the last step's. Figure: {path / 'compare.png'}")
