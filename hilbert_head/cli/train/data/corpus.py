"""A run's training and validation tokens."""

import hashlib
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from hilbert_head.cli import hub
from hilbert_head.cli.files import InputError
from hilbert_head.cli.train.config import Config
from hilbert_head.cli.train.data import selection, shards, text
from hilbert_head.cli.train.data.documents import Source
from hilbert_head.cli.train.data.shards import Shard
from hilbert_head.cli.train.data.windows import Windows

_HELD_OUT = 20  # One part in this many.
_CHECKED_AT_START, _CHECKED_AT_ONCE = 1 << 28, 1 << 22  # Tokens. The rest are checked when read.


class Corpus(NamedTuple):
    train: Windows
    validation: Windows
    vocab_size: int
    tokenizer: Tokenizer | None

    def fingerprint(self) -> str:
        """Tells a resumed run whether its data changed, from each shard's length and two ends."""
        digest = hashlib.sha256()
        for _, tokens in self.train.parts + self.validation.parts:
            ends = np.asarray(tokens[:4096]), np.asarray(tokens[-4096:])
            digest.update(np.concatenate([[len(tokens)], *ends]).astype("<i8").tobytes())
        return digest.hexdigest()[:24]


def _say(what: str, paths: list[Path], most: int = 3) -> None:
    if paths:
        names = ", ".join(repr(str(path).removeprefix(f"{Path.cwd()}/")) for path in paths[:most])
        more = f" and {len(paths) - most} more" * (len(paths) > most)
        print(f"{what}: {names}{more}", file=sys.stderr)


def _choose(config: Config) -> tuple[list[Source], list[Source]]:
    """The files for training and for validation. It prints them, and those that it leaves out."""
    splits, left_out = selection.select(config.data, config.text_column)
    if not config.data:
        library = (Source(path, None) for path in selection.standard_library())
        splits["train"] = [source for source in library if source.has_text()]
    given = selection.select(config.validation_data, config.text_column).splits
    held = given["validation"] or given["train"] or given["test"] or splits["validation"]
    if not held and splits["train"] and not shards.is_shard(splits["train"][0].path):
        held = splits["train"][_HELD_OUT - 1 :: _HELD_OUT]
    taken = {source.path.resolve() for source in held}
    train, *unused = ([x for x in xs if x.path.resolve() not in taken] for xs in splits.values())
    if not train:
        raise InputError("Every data file is validation or test data. Name the files to train on.")
    if config.data:
        _say("Training on", [source.path for source in train])
    else:
        print(f"Training on {len(train)} files of Python's standard library.", file=sys.stderr)
    if config.data or config.validation_data:
        _say("Validating on", [source.path for source in held])
    _say("Left out, as a held-out split", [source.path for xs in unused for source in xs])
    for reason, paths in left_out.items():
        _say(f"Left out, as {reason}", paths, len(paths) if reason == "metadata" else 3)
    return train, held


def _hold_out_tail(parts: list[Shard], context: int) -> tuple[list[Shard], list[Shard]]:
    print("Validating on the end of the training data, which is held out.", file=sys.stderr)
    name, tokens = parts[-1]
    cut = max(len(tokens) - max(len(tokens) // _HELD_OUT, context + 1), 0)
    return [*parts[:-1], Shard(name, tokens[:cut])], [Shard(name, tokens[cut:])]


def _open_shards(sources: list[Source], vocab_size: int, config: Config) -> list[Shard]:
    parts = [shards.open_shard(x.path, vocab_size, config.token_dtype) for x in sources]
    for part in parts:
        count = min(len(part.tokens), _CHECKED_AT_START // len(parts))
        for start in range(0, count, _CHECKED_AT_ONCE):
            part.read(start, min(start + _CHECKED_AT_ONCE, count), vocab_size)
    return [part for part in parts if len(part.tokens)] or parts


def load(config: Config, trained: Tokenizer | None = None) -> Corpus:
    """`trained` is the BPE that a resumed run made for itself."""
    files, held = _choose(config)
    kinds = {shards.is_shard(source.path): source.path for source in files + held}
    if len(kinds) > 1:
        raise InputError(
            f"The data mixes token shards ({kinds[True]}) and text ({kinds[False]}). Name the "
            "files of one kind, as in --data folder/*.bin."
        )
    tokenizer = hub.load_tokenizer(config.tokenizer) if config.tokenizer else None
    if True in kinds:
        size = hub.vocabulary(tokenizer) if tokenizer else config.vocab_size
        train, validation = _open_shards(files, size, config), _open_shards(held, size, config)
    else:
        if (end := config.end_token) is None:
            end = text.end_token(config.tokenizer or "", tokenizer) if tokenizer else text.END
        first, second, tokenizer = text.tokenize(
            files, held, tokenizer or trained or config.vocab_size, end
        )
        train, validation, size = [first], [second], hub.vocabulary(tokenizer)
    if not config.validation_data and all(len(p.tokens) <= config.context for p in validation):
        train, validation = _hold_out_tail(train, config.context)
    corpus = Corpus(
        Windows(train, config.context, size, config.seed),
        Windows(validation, config.context, size, 0),
        size,
        tokenizer,
    )
    for name, windows in (("training", corpus.train), ("validation", corpus.validation)):
        if not len(windows):
            raise InputError(
                f"The {name} data is shorter than one sequence of {config.context + 1} tokens. "
                "Give more data, or lower --context."
            )
    return corpus
