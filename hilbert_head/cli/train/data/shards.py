"""Token shards on disk. A file is open only while it is read."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hilbert_head.cli.files import InputError, map_npy

# llm.c's header is 256 little-endian int32: magic, version, token count, and zeros.
_HEADER_BYTES = 1024
_FORMATS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_FOREIGN = (b"LITPKDS", b"MMIDIDX", b"TNTIDX", b"PK\3\4", b"\x1f\x8b\b", b"\x89HDF", b"\x93NUMPY")


def is_shard(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".npy", ".ds")


@dataclasses.dataclass(frozen=True)
class _OnDisk:
    """Sliced as an array is, and read by `np.asarray`."""

    path: Path
    dtype: np.dtype
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, where: slice) -> "_OnDisk":
        part = range(self.length)[where]
        offset = self.offset + part.start * self.dtype.itemsize
        return _OnDisk(self.path, self.dtype, offset, len(part))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        ids = np.fromfile(self.path, self.dtype, self.length, offset=self.offset)
        if len(ids) < self.length:
            raise InputError(f"{self.path} has shrunk since the run began. Restore it, and resume.")
        return ids


class Shard(NamedTuple):
    name: str
    tokens: np.ndarray | _OnDisk

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        ids = np.asarray(self.tokens[start:stop])
        if len(ids) and (ids.max() >= vocab_size or ids.min() < 0):
            at = int(np.argmax((ids >= vocab_size) | (ids < 0)))
            raise InputError(
                f"{self.name} holds the token id {ids[at]}, outside a vocabulary of {vocab_size}. "
                "Set --vocab-size or --tokenizer, and --token-dtype, to match the shards."
            )
        return ids


def headerless(path: Path, dtype: np.dtype) -> _OnDisk:
    size = path.stat().st_size
    if size % dtype.itemsize:
        raise InputError(
            f"{path} is truncated: {size} bytes is no whole number of {dtype.name} tokens. "
            "Copy it again, or set --token-dtype."
        )
    return _OnDisk(path, dtype, 0, size // dtype.itemsize)


def _open_npy(path: Path) -> np.ndarray | _OnDisk:
    tokens = map_npy(path)
    if tokens.dtype.kind not in "iu":
        raise InputError(f"{path} holds {tokens.dtype}. Save token ids as integers.")
    if not tokens.flags.c_contiguous:
        return np.array(tokens).reshape(-1)
    return _OnDisk(path, tokens.dtype, tokens.offset, tokens.size)


def _open_llmc(path: Path, magic: int, version: int, count: int) -> _OnDisk:
    size, (known, code) = path.stat().st_size, _FORMATS[magic]
    if size >= _HEADER_BYTES and version != known:
        raise InputError(
            f"{path} has magic {magic} with version {version}. Write it as version {known}."
        )
    if size != (promised := _HEADER_BYTES + count * np.dtype(code).itemsize):
        raise InputError(
            f"{path} is truncated or overlong: its header promises {count} tokens, or "
            f"{promised} bytes, and it has {size}. Copy it again."
        )
    return _OnDisk(path, np.dtype(code), _HEADER_BYTES, count)


def _doubt(start: bytes, words: list[int], tokens: _OnDisk) -> str | None:
    """Why a file that begins with `start` cannot be bare ids of the type that it is read as."""
    ids, size = np.asarray(tokens[:4096]), len(tokens) * tokens.dtype.itemsize
    offsets = words[0] > 0 and words[1] == 4 * (words[0] + 2)  # litdata's chunks.
    counted = size > 64 and not words[1] and words[0] in {(size - 8) // n for n in (1, 2, 4)}
    padded = size > _HEADER_BYTES and words[0] >> 16 and not any(start[32:_HEADER_BYTES])
    if start.startswith(_FOREIGN) or offsets or counted or padded:
        return "it starts with a header of an unknown format"
    # The upper halves of wider ids are 0, or nearly so.
    upper = 3 if tokens.dtype.itemsize == 2 and ids.max(initial=0) > 255 else 0
    if len(ids) > 16 and ids[1::2].max() <= upper < ids[::2].max():
        return f"every second token is nearly 0, so its ids seem wider than {tokens.dtype.name}"
    if tokens.dtype.itemsize > 1 and len(start) > 512 and min(start) > 8:
        return "it holds text, or one byte a token"
    return None


def open_shard(path: Path, vocab_size: int, token_dtype: str | None = None) -> Shard:
    with path.open("rb") as file:
        start = file.read(8192)
    words = np.frombuffer(start[:12].ljust(12, b"\0"), "<i4").tolist()
    if path.suffix.lower() == ".npy" and start.startswith(b"\x93NUMPY"):
        return Shard(str(path), _open_npy(path))
    if words[0] in _FORMATS:
        return Shard(str(path), _open_llmc(path, *words))
    name = token_dtype or ("uint16" if vocab_size <= 2**16 else "uint32")
    tokens = headerless(path, np.dtype(name).newbyteorder("<"))
    if doubt := _doubt(start, words, tokens):
        raise InputError(
            f"{path} is not bare {name} ids: {doubt}. Set --token-dtype, or write the ids with "
            "numpy.save."
        )
    return Shard(str(path), tokens)
