"""The study's texts, as sequences of a model's tokens."""

import collections
import functools
import gzip
import hashlib
import io
import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from hilbert_head.cli.files import cache_folder, write_whole
from studies.fine_tuning.protocol import MARKERS

Exchange = tuple[list[int], list[int]]  # The tokens of a user's turn, and of the reply.
_HELD_OUT, _CALLS_HELD_OUT = 8, 3  # One document in this many.
_EUROPARL = {"Finnish": "finnish/*.fi", "Swedish": "swedish/*.sv", "Dutch": "dutch/*.nl"}
_NLTK = "python -m nltk.downloader abc europarl_raw switchboard"
_DEBIAN = "apt-get install linux-doc-6.1=6.1.176-1"


class Text(NamedTuple):
    """Two arrays of (sequence, position), and each added token as the old tokens that spell it.

    No document is in both arrays.
    """

    train: np.ndarray
    held_out: np.ndarray
    spellings: list[list[int]]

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
        tokens = np.concatenate([self.train, self.held_out])
        return hashlib.sha256(tokens.astype("<i4").tobytes()).hexdigest()[:16]


def _found(folder: Path, pattern: str, remedy: str) -> list[Path]:
    if not (paths := sorted(folder.glob(pattern))):
        raise SystemExit(f"There is no {folder / pattern}. Get it with: {remedy}")
    return paths


def _from_nltk(pattern: str) -> list[Path]:
    folder = Path(os.environ.get("NLTK_DATA", "~/nltk_data")).expanduser()
    return _found(folder / "corpora", pattern, _NLTK)


def _documents(name: str) -> list[str]:
    if name == "News":  # ABC's science news. Blank lines separate the articles.
        return _from_nltk("abc/science.txt")[0].read_text("latin-1").split("\n\n")
    if name in _EUROPARL:  # Ten days of the European Parliament's proceedings.
        return [path.read_text() for path in _from_nltk(f"europarl_raw/{_EUROPARL[name]}")]
    if name == "German":  # Quotations, with a line of "%" between them.
        (path,) = _found(
            Path("/usr/share/games/fortunes/de"), "zitate", "apt-get install fortunes-de"
        )
        return path.read_text().split("\n%\n")
    if name == "Chinese":  # The Linux manual.
        manual = Path("/usr/share/doc/linux-doc-6.1/Documentation/translations")
        pages = _found(manual, "zh_CN/**/*.rst.gz", _DEBIAN)
        return [gzip.decompress(path.read_bytes()).decode() for path in pages]
    raise ValueError(f"There is no text {name!r}. The docstring of `load` lists them.")


def with_added_tokens(
    streams: list[np.ndarray], count: int, first: int
) -> tuple[list[np.ndarray], list[list[int]]]:
    """The `count` commonest pairs of tokens in the first stream get ids from `first` on.

    It returns the streams with those ids in them, and the pairs.
    """
    pairs = collections.Counter(itertools.pairwise(streams[0].tolist())).most_common(count)
    ids = {pair: first + i for i, (pair, _) in enumerate(pairs)}

    def merged(stream: np.ndarray) -> np.ndarray:
        found: list[int] = []
        for token in stream.tolist():
            is_pair = found and (found[-1], token) in ids
            found.append(ids[found.pop(), token] if is_pair else token)
        return np.array(found)

    return list(map(merged, streams)), list(map(list, ids))


def exchanges(call: str, speakers: str) -> list[tuple[str, str]]:
    """One speaker's turns in a Switchboard call, each with its reply, if that ends a sentence.

    `speakers` is "AB" or "BA", and the first of them is the user.
    """
    _, *parts = re.split(r"^@*([AB])\.\d+:", call, flags=re.M)
    turns = zip(parts[::2], (" ".join(x.split()) for x in parts[1::2]), strict=True)
    return [
        (said, reply)
        for (first, said), (second, reply) in itertools.pairwise(turns)
        if first + second == speakers and reply.endswith((".", "?", "!"))
    ]


def as_chats(call: list[Exchange], length: int, first: int) -> list[list[int]]:
    """Sequences of `length` tokens that open with a user's turn. The markers' ids start at `first`.

    An exchange that is longer than a sequence is left out, and a sequence's last one is cut short.
    """
    user, assistant, end = range(first, first + len(MARKERS))
    chats: list[list[int]] = [[]]
    for said, reply in call:
        if len(marked := [user, *said, end, assistant, *reply, end]) <= length:
            chats[-1] += marked
        if len(chats[-1]) >= length:
            chats.append([])
    return [x[:length] for x in chats[:-1]]


def in_replies(chats: np.ndarray, first: int) -> np.ndarray:
    """Whether each token is the assistant's. Its end marker is, and its role's marker is not."""
    user, assistant, _ = range(first, first + len(MARKERS))
    replying = np.cumsum(chats == assistant, -1) == np.cumsum(chats == user, -1)
    return replying & (chats != assistant)


def _chat(model: str, context: int, first: int) -> Text:
    tokenizer = Tokenizer.from_pretrained(model)

    def ids(text: str) -> list[int]:
        return tokenizer.encode(text).ids

    def of_call(call: str, speakers: str) -> list[list[int]]:
        pairs = [(ids(said), ids(reply)) for said, reply in exchanges(call, speakers)]
        return as_chats(pairs, context + 1, first)

    calls = _from_nltk("switchboard/transcript")[0].read_text("latin-1").strip().split("\n\n")
    chats = [of_call(x, "AB") + of_call(x, "BA") for x in calls]
    train = [x for i, call in enumerate(chats) if i % _CALLS_HELD_OUT for x in call]
    held_out = [x for call in chats[::_CALLS_HELD_OUT] for x in call]
    return Text(np.array(train), np.array(held_out), list(map(ids, MARKERS)))


@functools.cache
def load(name: str, model: str, context: int, added: int = 0, first_added: int = 0) -> Text:
    """`name` is "News", "Chat", "German", "Chinese", "Finnish", "Swedish" or "Dutch"."""
    if name == "Chat":
        return _chat(model, context, first_added)
    path = cache_folder() / "finetune" / f"{name}-{model.replace('/', '--')}.npz"
    if not path.exists():
        documents, tokenizer = _documents(name), Tokenizer.from_pretrained(model)
        end = tokenizer.token_to_id("<|endoftext|>")
        ids = [[*x.ids, end] for x in tokenizer.encode_batch(documents)]
        train = [x for i, x in enumerate(ids) if i % _HELD_OUT]
        file = io.BytesIO()
        np.savez_compressed(file, np.concatenate(train), np.concatenate(ids[::_HELD_OUT]))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, file.getvalue())
    streams, pairs = with_added_tokens(list(np.load(path).values()), added, first_added)
    windows = functools.partial(np.lib.stride_tricks.sliding_window_view, window_shape=context + 1)
    train, held_out = (windows(tokens)[::context] for tokens in streams)
    return Text(train, held_out, pairs)
