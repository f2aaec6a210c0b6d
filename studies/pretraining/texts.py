"""The study's tokens: training text, one held-out pool in two random halves, and bad batches."""

import functools
import gzip
import hashlib
import io
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hilbert_head.cli.files import cache_folder, write_whole
from hilbert_head.cli.train import data
from hilbert_head.cli.train.config import Config
from hilbert_head.cli.train.data import Shard

_HELD_OUT = 8  # One file in this many.
_KERNEL = {"kernel": 12, "more-kernel": 4}  # One of Linux's C files in this many.
_BURST_STEPS, _NEW_TOKENS = 4, 64


class Text(NamedTuple):
    train: list[Shard]
    pool: data.Windows  # Its order is random, so its even and odd positions are random halves.
    counts: np.ndarray  # Of each token in the training text.
    digest: str
    corpus: data.Corpus

    def held_out(self, phase: str, sequences: int) -> np.ndarray:
        if 2 * sequences > len(self.pool):
            raise SystemExit(f"The study needs {2 * sequences} held-out sequences. Give more data.")
        return self.pool.read(range(phase == "report", 2 * sequences, 2))


def _files(kind: str) -> list[str]:
    if kind == "code":
        return [str(path) for path in data.standard_library() if path.stat().st_size]
    if kind != "prose":
        raise ValueError(f"There is no text {kind!r}. The docstring of `load` lists them.")
    found = sorted(Path("/usr/share/doc").glob("linux-doc-*/Documentation/**/*.rst.gz"))
    if not found:
        raise SystemExit("The prose is Debian's linux-doc: apt-get install linux-doc-6.1=6.1.176-1")
    return [str(path) for path in found if "translations" not in path.parts]


def _kernel_shards(kind: str, vocab_size: int) -> tuple[str, ...]:
    """Some of Linux's C files, as two shards for training and one that is held out."""
    paths = [cache_folder() / "study-text" / f"{kind}-{vocab_size}-{i}.npy" for i in range(3)]
    if not paths[-1].exists():
        source = Path("/usr/src/linux-source-6.1.tar.xz")
        if not source.exists():
            raise SystemExit("The text is Debian's: apt-get install linux-source-6.1=6.1.176-1")
        with tarfile.open(source) as archive, tempfile.TemporaryDirectory() as folder:
            members = [x for x in archive if x.isfile() and x.name.endswith(".c")][:: _KERNEL[kind]]
            files = tuple(f"{folder}/{i}.txt" for i in range(len(members)))
            for name, member in zip(files, members, strict=True):
                Path(name).write_bytes(archive.extractfile(member).read())
            corpus = data.load(Config(data=files, vocab_size=vocab_size))
        train, held = corpus.train.parts[0].tokens, corpus.validation.parts[0].tokens
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        for path, tokens in zip(paths, [*np.array_split(train, 2), held], strict=True):
            np.save(file := io.BytesIO(), np.asarray(tokens, np.uint16))
            write_whole(path, file.getvalue())
    return tuple(map(str, paths))


@functools.cache
def load(kind: str, vocab_size: int, context: int, shards: tuple[str, ...] = ()) -> Text:
    """`kind` is "code", "prose", one of `_KERNEL`, or "shards" for the user's own."""
    if kind == "shards" and not shards:
        raise SystemExit("This setting reads token shards. Name them with --data.")
    if kind in _KERNEL:
        parts = _kernel_shards(kind, vocab_size)
        files, held = parts[:-1], parts[-1:]
    else:
        files = shards if kind == "shards" else tuple(_files(kind))
        held = () if kind == "shards" else files[_HELD_OUT - 1 :: _HELD_OUT]
    corpus = data.load(
        Config(data=files, validation_data=held, vocab_size=vocab_size, context=context)
    )
    digest, counts = hashlib.sha256(), np.zeros(vocab_size, np.int64)
    for part in corpus.train.parts + corpus.validation.parts:
        # Of a long shard, its length and its start.
        tokens = part.read(0, 2**24, vocab_size)
        digest.update(f"{len(part.tokens)} ".encode() + tokens.astype("<u4").tobytes())
    for part in corpus.train.parts:
        counts += np.bincount(part.read(0, 2**24, vocab_size), minlength=vocab_size)
    return Text(corpus.train.parts, corpus.validation, counts, digest.hexdigest()[:16], corpus)


@functools.cache
def _prose_in_code_tokens(vocab_size: int, context: int) -> data.Windows:
    tokenizer = load("code", vocab_size, context).corpus.tokenizer
    pages = [gzip.decompress(Path(name).read_bytes()).decode() for name in _files("prose")[::8]]
    ids = np.concatenate([np.array(x.ids, np.int32) for x in tokenizer.encode_batch(pages)])
    return data.Windows([Shard("prose", ids)], context, vocab_size, 0)


class Feed:
    """One run's batches and held-out sequences, with the `failure` that it meets in mid-run."""

    def __init__(self, text: Text, config: Config, phase: str, failure: str, tokens: int) -> None:
        self.config, self.failure, self.middle = config, failure, config.steps // 2
        self.windows = data.Windows(text.train, config.context, config.vocab_size, config.seed)
        if config.steps * config.batch_size > len(self.windows):
            raise SystemExit("The study repeats no data, and has too little. Give more.")
        self.held_out = text.held_out(phase, tokens // config.context)
        self.by_count = np.argsort(-text.counts, kind="stable")
        self.unused = text.counts == 0
        if failure == "switch":
            self.other = _prose_in_code_tokens(config.vocab_size, config.context)
            self.held_out = self.other.read(range(len(self.held_out)))
        self.probe = self.held_out[: max(256 // config.context, 1)]
        if failure == "new-tokens":
            self.held_out = self._with_new_tokens(self.held_out)
        served = [self.held_out, self.probe, *map(self.batch, (0, self.middle, config.steps - 1))]
        sample = hashlib.sha256(np.concatenate(served).astype("<i4").tobytes())
        self.digest = f"{text.digest} {sample.hexdigest()[:8]}"

    def _with_new_tokens(self, batch: np.ndarray) -> np.ndarray:
        """The last of the vocabulary, which the text hardly has, take over from frequent tokens."""
        renamed = np.arange(self.config.vocab_size, dtype=np.int32)
        renamed[self.by_count[_NEW_TOKENS : 2 * _NEW_TOKENS]] = self.by_count[-_NEW_TOKENS:]
        return renamed[batch]

    def batch(self, step: int) -> np.ndarray:
        size, late = self.config.batch_size, step - self.middle
        batch = self.windows.read(range(step * size, (step + 1) * size))
        if self.failure == "burst" and 0 <= late < _BURST_STEPS:
            batch[:] = self.by_count[len(self.by_count) * 3 // 4]
        elif self.failure == "new-tokens" and late >= 0:
            batch = self._with_new_tokens(batch)
        elif self.failure == "switch" and late >= 0:
            order = np.random.default_rng([self.config.seed, step])
            places = order.integers(len(self.held_out), len(self.other), size)
            batch = np.concatenate([self.other.read(range(i, i + 1)) for i in places])
        return batch
