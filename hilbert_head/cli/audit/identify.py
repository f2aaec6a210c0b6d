"""Which tensor is the head, from their names and shapes, config.json and the shard index."""

import collections
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

import hilbert_head as hh
from hilbert_head.cli.audit.stores import Entry, Store, is_numbered
from hilbert_head.cli.files import InputError

_MAKES_LOGITS = (
    r"LM\b|LMHead|ConditionalGeneration|PreTraining|Seq2Seq|MTModel|ToText|EncoderDecoder"
)
_ADAPTER = r"(^|[./])(lora_\w+|base_model|modules_to_save)([./]|$)"
_OTHER_OUTPUT = (
    r"(^|[./])(score|classifi\w+|qa_outputs|(v|value|reward)_head|pooler|fc|head)[./]\w+$"
)


class Identified(NamedTuple):
    entry: Entry
    values: np.ndarray
    vocab_axis: int | None
    of_tokens: bool  # False for a matrix that the user named, and that is no head or table.
    tied: bool
    note: str | None = None


def setting(config: dict[str, Any], key: str) -> Any:
    """A multimodal model's config keeps the language model's settings one level down."""
    inner = config.get("text_config")
    return inner.get(key, config.get(key)) if isinstance(inner, dict) else config.get(key)


def _found(entries: Iterable[Entry], **options: Any) -> tuple[Entry, int | None] | None:
    """The tensor that the library would take for the head of these, and its vocabulary's axis."""
    by_path = {x.name: x for x in entries}
    shapes = {path: jax.ShapeDtypeStruct(x.shape, "float32") for path, x in by_path.items()}
    try:
        head: Any = hh.find_head(shapes, **options)
    except ValueError:
        return None
    return by_path[head.path], head.vocab_axis


def _is_named_head(name: str) -> bool:
    """With no token table beside it, only a head's name can make a matrix the head."""
    return _found([Entry(name, (9, 4), "float32", lambda: np.zeros((9, 4)))]) is not None


def _is_table(entry: Entry) -> bool:
    return bool(_found([entry], allow_tied=True)) and not _is_named_head(entry.name)


def _has_rival(head: Entry, entries: list[Entry]) -> bool:
    """Whether another matrix has a row for each token. A bias of shape (1, V) is no matrix."""
    others = (x.shape for x in entries if x is not head and not is_numbered(x.name))
    return any(head.shape[0] in shape and math.prod(shape) > max(shape) for shape in others)


def _objection(store: Store, config: dict[str, Any], tables: list[Entry]) -> str | None:
    """Why the lack of a separate head does not show that the token table is one."""
    declared, kinds = setting(config, "tie_word_embeddings"), str(config.get("architectures") or "")
    if any(re.search(_ADAPTER, entry.name) for entry in store.entries):
        return "it is an adapter. Merge it into its base model, or inspect that"
    for name, file in (store.elsewhere or {}).items():
        if not is_numbered(name) and _is_named_head(name):
            return f"{name} is in the shard {file}. Give that, or the folder"
    if kinds and not re.search(_MAKES_LOGITS, kinds):
        return f"its architectures are {kinds:.80}, so it is a classifier or a bare body"
    if declared is False:
        return "config.json says that it is not tied, so it is a draft model or a part of one"
    if declared or (kinds and not store.elsewhere):  # Transformers leaves out a tie, its default.
        return None
    if store.elsewhere == {}:
        return "it is one shard of several. Give a folder with them all"
    for x in store.entries:
        if len(x.shape) == 2 and not is_numbered(x.name) and re.search(_OTHER_OUTPUT, x.name):
            return f"it ends in {x.name}, as a classifier or a draft model does"
    if tables and not _found(store.entries, allow_tied=True):
        return "another of its layers may make the output, and no config.json says that it is tied"
    return None if len(store.entries) > len(tables) else "it holds nothing but a token table"


def _search(store: Store, config: dict[str, Any], tables: list[Entry]) -> Entry | str | None:
    """The head, or why there is none."""
    for x in store.entries:
        if len(x.shape) > 1 and not x.is_float and _is_named_head(x.name):
            return f"{x.name} is {x.dtype}. Give a model that is not quantised"
    if found := _found(store.entries):
        return found[0]
    # A table of another size, such as one with audio tokens, can hide the head from the library.
    found = _found(x for x in store.entries if x not in tables and not is_numbered(x.name))
    if found and setting(config, "vocab_size") in found[0].shape:
        return found[0]
    if not any(len(x.shape) == 2 for x in store.entries):
        return None
    if objection := _objection(store, config, tables):
        return objection
    # The files show a tie, unless a matrix could be an untied head that the library will not pick.
    sized = [x for x in tables if x.shape[1] == setting(config, "hidden_size")] or tables
    found = _found(sized, allow_tied=True)
    if found and _has_rival(found[0], [x for x in store.entries if x not in tables]):
        found = _found(store.entries, allow_tied=True)  # The rival may be a table of positions.
    return found[0] if found else None


def _read(entry: Entry) -> np.ndarray:
    if not entry.is_float:
        raise InputError(f"{entry.name} is {entry.dtype}. Give a checkpoint that is not quantised.")
    return entry.read()


def identify(
    store: Store, config: dict[str, Any], source: str, tensor: str | None, *, compare: bool
) -> Identified:
    """With `compare`, a table is read too, since some tied models store theirs under both names."""
    for name, count in collections.Counter(x.name.replace(".", "/") for x in store.entries).items():
        if count > 1:
            raise InputError(f"Several files in {source} hold {name}. Give one file.")
    tables = [x for x in store.entries if len(x.shape) == 2 and _is_table(x)]
    tables = [x for x in tables if not is_numbered(x.name)] or tables
    own = _search(store, config, tables)
    if isinstance(own, str) and not tensor:
        raise InputError(f"Found no head in {source}: {own}. --tensor measures any matrix.")
    wanted = tensor or (own.name if isinstance(own, Entry) else None)
    found = _found(store.entries, head=wanted) if wanted else None
    if not found or len(found[0].shape) != 2:
        largest = sorted(store.entries, key=lambda x: -math.prod(x.shape))[:5]
        largest.sort(key=lambda x: x in tables)
        listing = ", ".join(f"{x.name!r} {x.shape}" for x in largest) or "none"
        problem = f"{tensor!r} is not one matrix" if tensor else "Found no head"
        raise InputError(
            f"{problem} in {source}. Name a rank-2 tensor with --tensor. The largest: {listing}."
        )
    (head, axis), declared = found, setting(config, "tie_word_embeddings")
    values, is_head, note = _read(head), head is own, None
    # Transformers leaves a tie out of config.json, since it is the default.
    by_default = declared is None and config.get("architectures") and store.elsewhere is None
    alone = all(2 * x.shape[0] < head.shape[0] for x in tables)  # No table has the head's tokens.
    if is_head and head in tables:
        tied = True
        if compare and not (declared or config.get("architectures")):
            note = f"No config.json confirms that {source} is tied. It has no other head."
    elif is_head and alone and (declared or (by_default and not _has_rival(head, store.entries))):
        tied = True  # The table is stored under the head's name alone.
    else:
        twins = [own] if head in tables and isinstance(own, Entry) else []
        if is_head:
            twins = tables or [x for x in store.entries if x is not head]
        twins = [x for x in twins if (x.shape, x.dtype) == (head.shape, head.dtype)]
        same = compare and declared is not False
        tied = same and any(np.array_equal(values, twin.read()) for twin in twins)
    of_tokens = is_head or head in tables or _is_named_head(head.name)
    return Identified(head, values, axis, of_tokens, tied, note)
