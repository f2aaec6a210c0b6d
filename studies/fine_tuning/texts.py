"""The study's texts, as sequences of a model's tokens."""

import collections
import functools
import gzip
import hashlib
import io
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from hilbert_head.cli.files import cache_folder, write_whole

_HELD_OUT = 8  # One document in this many.
_NLTK = "python -m nltk.downloader abc europarl_raw state_union"
_DEBIAN = "apt-get install linux-doc-6.1=6.1.176-1"


class Text(NamedTuple):
    """Arrays of (sequence, position). No document is in both."""

    train: np.ndarray
    held_out: np.ndarray

    def sample(self, half: int, tokens: int, seed: int) -> np.ndarray:
        """Held-out sequences from one of two halves: 0 for tuning, and 1 for what is reported.

        Each seed draws its own, so that an interval over seeds has the evaluation's noise too.
        """
        pool = np.random.default_rng(0).permutation(self.held_out)[half::2]
        return np.random.default_rng(seed).permutation(pool)[: tokens // (pool.shape[1] - 1)]

    def batches(self, seed: int, steps: int, size: int) -> np.ndarray:
        if steps * size > len(self.train):
            raise SystemExit(f"The run needs {steps * size} sequences, of only {len(self.train)}.")
        shuffled = np.random.default_rng(seed).permutation(self.train)
        return shuffled[: steps * size].reshape(steps, size, -1)

    def digest(self) -> str:
        return hashlib.sha256(np.concatenate(self).astype("<i4").tobytes()).hexdigest()[:16]


def _found(folder: Path, pattern: str, remedy: str) -> list[Path]:
    if not (paths := sorted(folder.glob(pattern))):
        raise SystemExit(f"There is no {folder / pattern}. Get it with: {remedy}")
    return paths


def _documents(name: str) -> list[str]:
    nltk = Path(os.environ.get("NLTK_DATA", "~/nltk_data")).expanduser() / "corpora"
    if name == "News":  # ABC's science news. Blank lines separate the articles.
        return _found(nltk, "abc/science.txt", _NLTK)[0].read_text("latin-1").split("\n\n")
    if name == "Speeches":  # The State of the Union addresses of 1945 to 2006.
        return [path.read_text("latin-1") for path in _found(nltk, "state_union/*.txt", _NLTK)]
    if name == "Finnish":  # Ten days of the European Parliament's proceedings.
        return [path.read_text() for path in _found(nltk, "europarl_raw/finnish/*.fi", _NLTK)]
    if name == "German":  # Quotations, with a line of "%" between them.
        (path,) = _found(
            Path("/usr/share/games/fortunes/de"), "zitate", "apt-get install fortunes-de"
        )
        return path.read_text().split("\n%\n")
    manual = Path("/usr/share/doc/linux-doc-6.1/Documentation/translations")
    pages = _found(manual, "zh_CN/**/*.rst.gz", _DEBIAN)  # The Linux manual in Chinese.
    return [gzip.decompress(path.read_bytes()).decode() for path in pages]


def with_added_tokens(streams: list[np.ndarray], count: int, first: int) -> list[np.ndarray]:
    """The `count` commonest pairs of tokens in the first stream get ids from `first` on."""
    pairs = collections.Counter(itertools.pairwise(streams[0].tolist())).most_common(count)
    ids = {pair: first + i for i, (pair, _) in enumerate(pairs)}

    def merged(stream: np.ndarray) -> np.ndarray:
        found: list[int] = []
        for token in stream.tolist():
            is_pair = found and (found[-1], token) in ids
            found.append(ids[found.pop(), token] if is_pair else token)
        return np.array(found)

    return list(map(merged, streams))


@functools.cache
def load(name: str, model: str, context: int, added: int = 0, first_added: int = 0) -> Text:
    """`name` is "News", "Speeches", "German", "Finnish" or "Chinese". The tokens are cached."""
    path = cache_folder() / "finetune" / f"{name}-{model.replace('/', '--')}.npz"
    if not path.exists():
        tokenizer = Tokenizer.from_pretrained(model)
        end = tokenizer.token_to_id("<|endoftext|>")
        ids = [[*x.ids, end] for x in tokenizer.encode_batch(_documents(name))]
        train = [x for i, x in enumerate(ids) if i % _HELD_OUT]
        file = io.BytesIO()
        np.savez_compressed(file, np.concatenate(train), np.concatenate(ids[::_HELD_OUT]))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, file.getvalue())
    streams = with_added_tokens(list(np.load(path).values()), added, first_added)
    windows = functools.partial(np.lib.stride_tricks.sliding_window_view, window_shape=context + 1)
    return Text(*(windows(tokens)[::context] for tokens in streams))
