"""Which of the named files are the corpus, and which of those are held out."""

import contextlib
import os
import re
import sysconfig
from pathlib import Path
from typing import NamedTuple

from hilbert_head.cli.files import BinaryFileError, InputError, is_remote, read_object, read_text
from hilbert_head.cli.train.data import bucket, shards
from hilbert_head.cli.train.data.documents import TABLES, Source, suffix

_METADATA = re.compile(
    r"(readme|licen[cs]e|citation|notice|changelog|(check|md5|sha\d*)_?sums?)(\.(md|txt|rst|cff))?"
    r"|merges\.txt|.*\.(metadata|index|idx|md5|sha\d+|crc|ya?ml)|_success|(dataset_\w+|state"
    r"|index|meta(data)?|\w*config|tokenizer|vocab|special_tokens_map|stats)\.json",
    re.IGNORECASE,
)
_SPLITS = {"train": "train(ing)?", "validation": "val(id|idation)?|dev", "test": "test(ing)?"}
_LINES = (".jsonl", ".ndjson")
_ANY_USE = (".json", ".csv", ".tsv")  # Source code has these too.
_PLAIN = (".txt", ".text", ".raw", ".tokens", "")
_PROSE = (*_PLAIN, ".md", ".rst")
_CONTAINERS = (".arrow", ".zip", ".tar", ".7z", ".lz4", ".tfrecord", ".h5", ".pt", ".pkl", ".npz")


class Selection(NamedTuple):
    splits: dict[str, list[Source]]  # "train" has all that is not named for another split.
    left_out: dict[str, list[Path]]  # By reason.


def standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
    files = (p for p in root.rglob("*.py") if not left_out & set(p.relative_to(root).parts))
    return sorted(p for p in files if not p.name.startswith("_sysconfig"))


def _walk(folder: Path) -> list[Path]:
    """All that is not hidden. Links to folders are followed last, and each folder is seen once."""
    found, seen, waiting = list[Path](), set(), [folder]
    while waiting:
        if (real := (here := waiting.pop()).resolve()) not in seen:
            seen.add(real)
            for path in sorted(p for p in here.iterdir() if not p.name.startswith(".")):
                if path.is_dir():
                    waiting.insert(0 if path.is_symlink() else len(waiting), path)
                else:
                    found.append(path)
    return sorted(found)


def _split(path: Path, root: Path) -> tuple[str | None, str]:
    """The split that the file or its nearest folder is named for, and the rest of that name."""
    for level in reversed(path.absolute().relative_to(root).parts):
        for split, word in _SPLITS.items():
            rest, found = re.subn(rf"(?<![a-z])({word})(?![a-z])", "", level.lower())
            if found:
                return split, re.sub(r"[\W\d_]", "", rest)
    return None, ""


def _is_metadata(path: Path, column: str) -> bool:
    """A file of a usual name, or a single JSON object. JSON with text at any depth is data."""
    usual = bool(_METADATA.fullmatch(path.name))
    if path.suffix.lower() == ".json":
        with contextlib.suppress(InputError):
            has_text = re.search(rf'(?i)"{re.escape(column)}"\s*:\s*"', read_text(path, 64))
            return not has_text and (usual or read_object(path) is not None)
    return usual


def _has_rows(path: Path, column: str) -> bool:
    with contextlib.suppress(InputError):
        return suffix(path) not in _ANY_USE or Source(path, column).has_text()
    return False


def _dataset(files: list[Path], root: Path, column: str, *, named: bool) -> list[Path] | None:
    """The files that hold a dataset's rows, or None for plain text or source code."""
    data = [path for path in files if not _is_metadata(path, column)]
    text = [p for p in data if suffix(p) not in TABLES and not shards.is_shard(p)]
    if not text:  # If JSON objects are all that there is, reading one says what it lacks.
        return data or [path for path in files if suffix(path) == ".json"] or None
    rows = sorted(path for path in set(data) - set(text) if _has_rows(path, column))
    if not rows:
        # "wiki.train" and "wiki.test" are splits, and so is a bare "val.txt". But among other
        # notes, "dog training" and "driving test" are titles.
        names = {_split(path, root) for path in text}
        splits, rests = {split for split, _ in names}, [rest for split, rest in names if split]
        titles = None in splits and len(rests) == len(set(rests) - {"", "txt"})
        is_split = len(splits - {None}) > 1 and not titles
        return data if is_split and all(suffix(path) in _PLAIN for path in text) else None
    prose = all(suffix(path) in _PROSE for path in text)
    text_bytes, row_bytes = (sum(path.stat().st_size for path in part) for part in (text, rows))
    if not prose and text_bytes > row_bytes:
        return None
    if named or (prose and all(suffix(path) in _LINES for path in rows)):
        return data
    raise InputError(
        f"{root} mixes data files ({rows[0].name}) and other text ({text[0].name}), so it is "
        f"unclear which is the corpus. Name the files, as in --data folder/*{rows[0].suffix}."
    )


def _select(files: list[Path], root: Path, column: str, into: Selection, *, named: bool) -> None:
    def leave(reason: str, path: Path) -> None:
        into.left_out.setdefault(reason, []).append(path)

    readable, containers = [], []
    for path in files:
        index = named and suffix(path) in (".index", ".idx")  # A shell's * takes these too.
        known = index or shards.is_shard(path) or suffix(path) in (".parquet", *_LINES)
        try:
            if not path.is_file():
                leave("a broken link, or no file", path)
            elif known or Source(path, None).has_text():
                readable.append(path)
            else:
                leave("empty", path)
        except BinaryFileError:
            if named:
                raise
            leave("not text", path)
            containers += [path] * (suffix(path) in _CONTAINERS)
    if containers and all(_is_metadata(path, column) for path in readable):
        raise InputError(
            f"Cannot read {containers[0]}, and the rest of {root} only describes it. Unpack it, or "
            "convert it to JSON lines or Parquet."
        )
    alone = named and len(files) == 1
    rows = readable if alone else _dataset(readable, root, column, named=named)
    splits = {path: _split(path, root)[0] if rows else None for path in rows or readable}
    if named and len(set(splits.values())) == 1:  # The user chose this split.
        splits = dict.fromkeys(splits)
    for path in readable:
        if path not in splits:
            leave("metadata", path)
        elif rows is None and (suffix(path) == ".parquet" or (shards.is_shard(path) and not named)):
            leave("not text", path)
        else:
            table = suffix(path) in (TABLES if rows else _LINES)
            source = Source(path, column if table else None)
            if not table or source.has_text():
                into.splits[splits[path] or "train"].append(source)
            else:
                leave("empty", path)


def select(names: tuple[str, ...], column: str) -> Selection:
    """Each folder is judged by itself, and the files that are named one by one together."""
    paths = [bucket.mirror(name) if is_remote(name) else Path(name).expanduser() for name in names]
    for name, path in zip(names, paths, strict=True):
        if not name or not path.exists():
            raise InputError(f"The data path {name!r} does not exist. Give a file or a folder.")
    found = Selection({split: [] for split in _SPLITS}, {})
    paths = [Path(os.path.abspath(path)) for path in paths]
    if files := [path for path in paths if not path.is_dir()]:
        root = Path(os.path.commonpath([path.parent for path in files]))
        _select(files, root, column, found, named=True)
    for folder in filter(Path.is_dir, paths):
        _select(_walk(folder), folder, column, found, named=False)

    def place(source: Source) -> int:
        return next(order[p] for p in (source.path, *source.path.parents) if p in order)

    order = {path: i for i, path in reversed(list(enumerate(paths)))}
    for sources in found.splits.values():
        sources[:] = {x.path.resolve(): x for x in sorted(sources, key=place)}.values()
    if names and not any(found.splits.values()):
        raise InputError(f"{', '.join(names)} is empty. Give text, tables or token shards.")
    return found
