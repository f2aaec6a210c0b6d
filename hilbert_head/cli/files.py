"""Reading users' files as they saved them, writing files whole, and the error for bad input."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

# A file may unpack to this many times its size, or to this many bytes if that is more.
_MOST_RATIO, _ANY_RATIO_BYTES = 500, 1 << 26


class InputError(Exception):
    """Something that the user can put right. The command line shows it without a traceback."""


class PreemptedError(InputError):
    """SIGTERM stopped the run."""


class BinaryFileError(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is not text. Save text as UTF-8, and token ids as .bin or .npy.")


def _open_zstd(path: Path) -> Any:
    import pyarrow  # Only here, so that the command can say when its extra is missing.

    return pyarrow.input_stream(path, "zstd")


_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,  # A frame, or a skippable one.
}


def check_unpacked(path: Path, size: int) -> None:
    if size > _ANY_RATIO_BYTES and size > _MOST_RATIO * path.stat().st_size:
        raise InputError(
            f"{path} unpacks to over {_MOST_RATIO} times its size, as no real text does. Unpack it "
            "yourself if it is meant."
        )


class _Unpacked(io.RawIOBase):
    """A file's bytes, decompressed and counted."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        with path.open("rb") as file:
            start = file.read(8)
        unpack = next((f for magic, f in _UNPACKERS.items() if re.match(magic, start)), io.FileIO)
        self.file = unpack(path)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self.file.readinto(buffer)
        self.size += count
        check_unpacked(self.path, self.size)
        return count


@contextlib.contextmanager
def _open(path: Path, errors: str) -> Iterator[TextIO]:
    with contextlib.closing((raw := _Unpacked(path)).file):
        buffer = io.BufferedReader(raw, 1 << 16)
        start = buffer.peek()[:8192]
        encoding = json.detect_encoding(start)
        # Many binary files begin as UTF-16 or UTF-32 does without its mark.
        signs = "[\0-\b]|\ufffd." if encoding.endswith("e") else "\0"
        text = start.decode(encoding, "replace").rstrip("\0")
        if re.search(signs, text) or (start and not start.strip(b"\0")):
            raise BinaryFileError(path)
        yield io.TextIOWrapper(buffer, encoding, errors)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A stream with "\\n" line ends, from UTF-8, UTF-16 or UTF-32, compressed or not."""
    try:
        with _open(path, "strict") as stream:
            yield stream
    except UnicodeError as error:
        with _open(path, "replace") as stream:
            line = 1
            while (text := stream.readline(1 << 16)) and "\ufffd" not in text:
                line += text.endswith("\n")
            while text and "\0" not in text.rstrip("\0"):
                text = stream.read(1 << 16)
            if text:  # No encoding of text has a zero character. A PDF's may come late.
                raise BinaryFileError(path) from error
            encoding = stream.encoding.upper().removesuffix("-SIG")
        raise InputError(
            f"{path}, line {line}, is not valid {encoding}. Mend that line, or if the whole file "
            "is in another encoding, save it as UTF-8."
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}. Check the path and the file.") from error


def read_text(path: Path, mebibytes: int) -> str:
    with open_text(path) as stream:
        text = stream.read((mebibytes << 20) + 1)
    if len(text) > mebibytes << 20:
        raise InputError(f"{path} is past the limit of {mebibytes} MiB. Is it the right file?")
    return text.lstrip("\ufeff").rstrip("\0\x1a")


def read_object(path: Path) -> dict[str, Any]:
    """A JSON file that some program wrote."""
    try:
        found = json.loads(read_text(path, 64))
        if not isinstance(found, dict):
            raise ValueError("it holds no object")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    return found


def map_npy(path: Path) -> np.memmap:
    """Opens a .npy by memory map, which never unpickles."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, OverflowError) as error:
        raise InputError(
            f"{path} is truncated, or not a plain .npy ({error}). Save it again."
        ) from error


def printable(text: str) -> str:
    """With control characters spelled out, so that a name in a file cannot drive the terminal."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def is_remote(path: object) -> bool:
    return "://" in str(path)


def children(folder: Any) -> list[Any]:
    """gcsfs lists a folder's marker object as the folder, or as a child of the same name."""
    listed = set(folder.iterdir()) - {folder} if folder.is_dir() else ()
    return sorted(x for x in listed if x.name != folder.name or x.exists())


def absolute(path: Any) -> Any:
    """As Orbax wants it. Resolving a URL would put the working directory before it."""
    return path if is_remote(path) else path.resolve()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hilbert-head"


def write_whole(path: Any, content: bytes) -> None:
    """Replaces `path` in one step, so that a killed process leaves the old file or the new."""
    draft = Path(path).with_name(f".{path.name}.tmp")
    try:
        if is_remote(path):  # A bucket shows no object until it is whole.
            path.write_bytes(content)
            return
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except Exception as error:  # A bucket's client raises kinds that are no OSError.
        draft.unlink(missing_ok=True)
        raise InputError(f"Cannot write {path} ({error}). Put that right, and resume.") from error
