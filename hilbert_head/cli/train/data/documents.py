"""The text in a file, as a stream: plain, or the text column of JSON, CSV or Parquet."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow
import pyarrow.parquet

from hilbert_head.cli.files import InputError, check_unpacked, open_text

# In characters. A piece of a document runs on from the first length to the end of its line.
_PIECE, _LONGEST_PIECE = 1 << 16, 1 << 18
_LONGEST_RECORD, _LARGEST_ROW_GROUP = 1 << 26, 1 << 32
_RECORD_START = re.compile(r"[^\s,\ufeff\0\x1a]")
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
Records = Iterator[tuple[str, Any]]  # Each with its place in the file.


def suffix(path: Path) -> str:
    """Of the file as it would be named once unpacked."""
    return (path.with_suffix("") if path.suffix.lower() in _PACKED else path).suffix.lower()


def _lines(stream: TextIO) -> Iterator[str]:
    while line := stream.readline(_LONGEST_RECORD):
        if len(line) == _LONGEST_RECORD:
            raise ValueError(f"a line is past the limit of {_LONGEST_RECORD >> 20} MiB")
        yield line.lstrip("\ufeff").rstrip("\0\x1a")


def _json_lines(path: Path, column: str) -> Records:
    with open_text(path) as stream:
        for number, line in enumerate(_lines(stream), 1):
            try:
                yield from [(f"line {number}", json.loads(line))] if line.strip() else []
            except (ValueError, RecursionError) as error:
                raise ValueError(f"line {number} is not one JSON value ({error})") from error


def _json(path: Path, column: str) -> Records:
    """An array of records, or records one after another."""
    text, at, in_array, number, decode = "", 0, False, 1, json.JSONDecoder().raw_decode
    with open_text(path) as stream:
        while True:
            at = start.start() if (start := _RECORD_START.search(text, at)) else len(text)
            if text.startswith("]" if in_array else "[", at):
                in_array, at = not in_array, at + 1
                continue
            try:
                record, at = decode(text, at)
            except RecursionError as error:
                raise ValueError(f"record {number} is nested past the limit") from error
            except json.JSONDecodeError as error:  # The record may go on past what was read.
                more = stream.read(max(len(text) - at, _PIECE))
                if not (more or start or in_array):
                    return
                if not more or len(text) - at > _LONGEST_RECORD:
                    reason = f"{error.msg}{', or it is past 64 MiB' * bool(more)}"
                    raise ValueError(f"record {number} is damaged ({reason})") from error
                text, at = text[at:] + more, 0
            else:
                yield f"record {number}", record
                number += 1


def _quotes_fields(path: Path) -> bool:
    """Some programs quote a TSV's fields as in CSV. To others a quotation mark is just text.

    It is text if it breaks CSV's rules, or if quoting would join lines that are each a whole row.
    """
    with open_text(path) as stream:
        tabs = {line.count("\t") for line in _lines(stream) if line.strip()}
    with open_text(path) as stream, contextlib.suppress(csv.Error):
        rows = csv.reader(_lines(stream), delimiter="\t", strict=True)
        joins = sum("\n" in field for row in rows for field in row)
        return not joins or len(tabs) > 1 or tabs == {0}
    return False


def _csv(path: Path, column: str) -> Records:
    csv.field_size_limit(_LONGEST_RECORD)
    with open_text(path) as stream:
        lines = _lines(stream)
        header = next((line for line in lines if line.strip()), "")
        splits = {mark: next(csv.reader([header], delimiter=mark), []) for mark in ",;\t"}
        alone = "\t" if suffix(path) == ".tsv" else ","
        mark = max(splits, key=lambda mark: (len(splits[mark]), mark == alone))
        quoted = mark != "\t" or header.startswith('"') or _quotes_fields(path)
        rows = csv.reader(lines, delimiter=mark, quotechar='"' if quoted else None, strict=True)
        for row in (row for row in rows if "".join(row).strip()):
            place = f"line {rows.line_num + 1}"
            yield place, dict(zip(names := splits[mark], row, strict=False))
            if len(row) != len(names):
                raise ValueError(f"{place} has {len(row)} fields, and the header {len(names)}")


def _parquet(path: Path, column: str) -> Records:
    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        sizes = [file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)]
        check_unpacked(path, sum(sizes))
        if max(sizes, default=0) > _LARGEST_ROW_GROUP:
            raise ValueError(f"a row group is past the limit of {_LARGEST_ROW_GROUP >> 30} GiB")
        names, unpacked = file.schema_arrow.names, 0
        wanted = [name for name in names if _is_named(name, column)] or names
        batches = file.iter_batches(16, columns=wanted, use_threads=False)
        for index, batch in enumerate(batches):
            check_unpacked(path, unpacked := unpacked + batch.nbytes)
            for number, record in enumerate(batch.to_pylist(), 16 * index + 1):
                yield f"row {number}", record


TABLES: dict[str, Callable[[Path, str], Records]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}


def _is_named(name: str, column: str) -> bool:
    return name.strip().lower() == column.lower()


def _texts(path: Path, column: str) -> Iterator[str]:
    try:
        for place, record in TABLES[suffix(path)](path, column):
            fields = record if isinstance(record, dict) else {column: record}
            named = (value for name, value in fields.items() if _is_named(name, column))
            text = fields.get(column, next(named, False))
            if not isinstance(text, str | None):
                remedy = "Name the right column with --text-column."
                if TABLES[suffix(path)] is _csv:
                    remedy += " Remove any lines above the columns' names."
                raise InputError(
                    f'{path}, {place}, has no "{column}" that is a string, among '
                    f"{list(fields)[:8]!r:.200}. {remedy}"
                )
            if text:  # JSON can spell half of a surrogate pair, which no tokenizer takes.
                yield text.encode(errors="replace").decode().replace("\r\n", "\n")
    except (ValueError, OSError, csv.Error, pyarrow.ArrowException) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"Cannot read {path} as {suffix(path)[1:]}: {reason:.200}. Mend it, or fetch it again."
        ) from error


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    """One document, cut at line ends, or failing that before a space, where tokens end anyway."""
    text, start = "", 0
    for chunk in itertools.chain(chunks, [""]):
        text, start = text[start:] + chunk, 0
        while len(text) - start > (_LONGEST_PIECE if chunk else 0):
            least, most = start + _PIECE, start + _LONGEST_PIECE
            stop = text.find("\n", least, most) + 1
            if not stop:
                stop = most if most >= len(text) else max(text.rfind(" ", least, most), least)
            yield text[start:stop]
            start = stop


def _chunks(path: Path) -> Iterator[str]:
    with open_text(path) as stream:
        chunk = stream.read(_LONGEST_PIECE).lstrip("\ufeff")
        while following := stream.read(_LONGEST_PIECE):
            yield chunk
            chunk = following
    yield from filter(None, [chunk.rstrip("\0\x1a")])


class Source(NamedTuple):
    """A table with its text in `column`, or with None, a file that is one document."""

    path: Path
    column: str | None

    def pieces(self) -> Iterator[str | None]:
        """The text, with None after each document."""
        if self.column is None:
            yield from _pieces(_chunks(self.path))
            yield None
        else:
            for text in filter(str.strip, _texts(self.path, self.column)):
                yield from _pieces([text])
                yield None

    def has_text(self) -> bool:
        return any(piece and piece.strip() for piece in self.pieces())
