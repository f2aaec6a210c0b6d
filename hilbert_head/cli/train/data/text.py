"""From text to cached token shards, in a stream."""

import hashlib
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from hilbert_head.cli import hub
from hilbert_head.cli.files import InputError, cache_folder
from hilbert_head.cli.train.data.documents import Source
from hilbert_head.cli.train.data.shards import Shard, headerless

END = "<|endoftext|>"
_USUAL_ENDS = (END, "</s>", "<eos>", "<|end_of_text|>", "[SEP]")
_BATCH = 1 << 19  # Characters encoded at a time.
_BPE_SAMPLE = 1 << 25  # Characters that the BPE is trained on, at most.
_CACHED = ("tokenizer.json", "train.bin", "validation.bin")


def end_token(source: str, tokenizer: Tokenizer) -> str:
    """What the tokenizer's own files say ends a text, or else its one token of a usual name."""
    path = Path(source).expanduser()
    home = hub.Home(str(path.parent) if path.is_file() else source)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        settings = home.settings(name)
        if found := settings.get("eos_token") or settings.get("sep_token"):
            return str(found.get("content") if isinstance(found, dict) else found)
    usual = [name for name in _USUAL_ENDS if tokenizer.token_to_id(name) is not None]
    if len(usual) != 1:
        raise InputError(
            f"{source} has no tokenizer_config.json that names its end-of-text token. Give it with "
            "--end-token, or pass '' to separate documents by nothing."
        )
    return usual[0]


def _pieces(sources: list[Source]) -> Iterator[str | None]:
    return (piece for source in sources for piece in source.pieces())


def _train_bpe(sources: list[Source], vocab_size: int) -> Tokenizer:
    if vocab_size <= 256:
        raise InputError(f"vocab_size is {vocab_size}. A byte-level BPE needs at least 257.")

    def sample() -> Iterator[str]:
        left = _BPE_SAMPLE
        for piece in filter(None, _pieces(sources)):
            # Training takes time quadratic in the length of a word, such as a line of DNA.
            yield from re.split(r"(\S{1024}|\s{1024})", piece)
            if (left := left - len(piece)) <= 0:
                return

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sample(), trainer)
    return tokenizer


def _dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if hub.vocabulary(tokenizer) <= 2**16 else "<u4")


def _batches(sources: list[Source]) -> Iterator[list[str | None]]:
    batch, size = list[str | None](), 0
    for piece in _pieces(sources):
        batch.append(piece)
        if (size := size + len(piece or "") + 64) > _BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def _encode(sources: list[Source], tokenizer: Tokenizer, end: str, path: Path) -> None:
    ends, dtype = [tokenizer.token_to_id(end)] if end else [], _dtype(tokenizer)
    if None in ends:
        raise InputError(f"The tokenizer has no token {end!r}. Give another with --end-token.")
    with path.open("wb") as out:
        for batch in _batches(sources):
            texts = list(filter(None, batch))
            encoded = iter(tokenizer.encode_batch_fast(texts, add_special_tokens=False))
            for piece in batch:
                out.write(np.array(next(encoded).ids if piece else ends, dtype).tobytes())


def _key(groups: tuple[list[Source], ...], recipe: str) -> str:
    digest = hashlib.sha256(f"2 {recipe}".encode())
    for sources in groups:
        digest.update(b"\xfe")  # No text has these two bytes.
        for piece in _pieces(sources):
            digest.update(piece.encode() if piece else b"\xff")
    return digest.hexdigest()[:24]


def _checksums(folder: Path) -> bytes:
    sums = {}
    for name in _CACHED:
        with (folder / name).open("rb") as file:
            sums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return json.dumps(sums).encode()


def _is_whole(folder: Path) -> bool:
    try:
        return _checksums(folder) == (folder / "checksums.json").read_bytes()
    except FileNotFoundError:
        return False


def tokenize(
    train: list[Source], validation: list[Source], tokenizer: Tokenizer | int, end: str
) -> tuple[Shard, Shard, Tokenizer]:
    """Encodes both groups, or finds them in the cache. A number is the size of a BPE to train."""
    recipe = str(tokenizer) if isinstance(tokenizer, int) else tokenizer.to_str()
    folder = cache_folder() / _key((train, validation), f"{end!r} {recipe}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_name(f".{folder.name}.lock")):
        if not _is_whole(folder):
            print(f"Tokenising into {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".draft-") as name:
                (draft := Path(name, "tokens")).mkdir()
                made = _train_bpe(train, tokenizer) if isinstance(tokenizer, int) else tokenizer
                (draft / "tokenizer.json").write_bytes(made.to_str().encode())
                _encode(train, made, end, draft / "train.bin")
                _encode(validation, made, end, draft / "validation.bin")
                (draft / "checksums.json").write_bytes(_checksums(draft))
                draft.rename(folder)
    found = hub.read_tokenizer(folder / "tokenizer.json")
    first, second = (
        Shard(str(folder / x), headerless(folder / x, _dtype(found))) for x in _CACHED[1:]
    )
    return first, second, found
