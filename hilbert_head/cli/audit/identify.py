"""Which tensor is the head, from their names and shapes, config.json and the shard index."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from hilbert_head._model import find, names
from hilbert_head._model.paths import Leaf
from hilbert_head.cli.audit.stores import Entry, Store, is_numbered
from hilbert_head.cli.files import InputError

_MAKES_LOGITS = r"LM|ConditionalGeneration|PreTraining|Seq2Seq|MTModel|EncoderDecoder"
_ADAPTER = r"(^|[./])(lora_\w+|base_model|modules_to_save)([./]|$)"
_OTHER_OUTPUT = r"score|classifi\w+|qa_outputs|(v|value|reward)_head|pooler|fc|head"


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


def _leaf(name: str, value: Any = None) -> Leaf:
    return Leaf(name.replace(".", "/"), value)


def _objection(store: Store, config: dict[str, Any], tree: find.Model) -> str | None:
    """Why the lack of a separate head does not show that the token table is one."""
    declared, kinds = setting(config, "tie_word_embeddings"), str(config.get("architectures") or "")
    if any(re.search(_ADAPTER, entry.name) for entry in store.entries):
        return "it is an adapter. Merge it into its base model, or inspect that"
    for name, file in (store.elsewhere or {}).items():
        if names.is_named_head(_leaf(name)) and not is_numbered(name):
            return f"{name} is in the shard {file}. Give that, or the folder"
    if kinds and not re.search(_MAKES_LOGITS, kinds):
        return f"its architectures are {kinds:.80}, so it is a classifier or a bare body"
    if declared is False:
        return "config.json says that it is not tied, so it is a draft model or a part of one"
    if declared or (kinds and not store.elsewhere):  # Transformers leaves out a tie, its default.
        return None
    if store.elsewhere == {}:
        return "it is one shard of several. Give a folder with them all"
    for leaf in (x for x in tree.leaves if len(x.shape) == 2):
        if not is_numbered(leaf.path) and re.fullmatch(_OTHER_OUTPUT, leaf.layer.split("/")[-1]):
            return f"it ends in {leaf.value.name}, as a classifier or a draft model does"
    return None if len(tree.leaves) > len(tree.tables) else "it holds nothing but a token table"


def _search(store: Store, config: dict[str, Any], tree: find.Model) -> list[Leaf] | str:
    """The head, or its rivals, or why there is none."""
    for leaf in tree.leaves:
        if names.is_named_head(leaf) and len(leaf.shape) > 1 and not leaf.value.is_float:
            return f"{leaf.value.name} is {leaf.value.dtype}. Give a model that is not quantised"
        if "lm_head/lora_" in leaf.path:
            return "it is an adapter. Merge it into its base model"
    if heads := find.untied_heads(tree):
        return [x for x in heads if len(x.shape) == 2]
    if not any(len(x.shape) == 2 for x in tree.leaves):
        return []
    # The files can show a tie where the tensors leave a doubt, and can rule one out.
    if objection := _objection(store, config, tree):
        return objection
    tables = find.tied_heads(tree)
    confirmed = setting(config, "tie_word_embeddings") or config.get("architectures")
    if tables and not confirmed and (outputs := find.other_outputs(tree)):
        return f"it ends in {outputs[0].value.name}, as a classifier does"
    return [x for x in tables if x.shape[1] == setting(config, "hidden_size")] or tables


def _read(entry: Entry) -> np.ndarray:
    if not entry.is_float:
        raise InputError(f"{entry.name} is {entry.dtype}. Give a checkpoint that is not quantised.")
    return entry.read()


def identify(
    store: Store, config: dict[str, Any], source: str, tensor: str | None, *, compare: bool
) -> Identified:
    """With `compare`, a table is read too, since some tied models store theirs under both names."""
    leaves: dict[str, Leaf] = {}
    for leaf in (_leaf(entry.name, entry) for entry in store.entries):
        if leaves.setdefault(leaf.path, leaf) is not leaf:
            raise InputError(f"Several files in {source} hold {leaf.value.name}. Give one file.")
    tree = find.read_model(list(leaves.values()))
    picks = found = _search(store, config, tree)
    if tensor:
        picks = [
            leaf
            for leaf in find.look_up(tree.leaves, tensor.replace(".", "/"))
            if len(leaf.shape) == 2
        ]
    if isinstance(picks, str):
        raise InputError(f"Found no head in {source}: {picks}. --tensor measures any matrix.")
    if len(picks) != 1:
        largest = picks or sorted(tree.leaves, key=lambda leaf: -math.prod(leaf.shape))
        listing = ", ".join(f"{x.value.name!r} {x.shape}" for x in largest[:5]) or "none"
        problem = f"{tensor!r} is not one matrix" if tensor else "Found no head"
        raise InputError(
            f"{problem} in {source}. Name a rank-2 tensor with --tensor. The likeliest: {listing}."
        )
    head, declared = picks[0], setting(config, "tie_word_embeddings")
    values, is_head = _read(head.value), found == [head]
    pair = [head, *found] if isinstance(found, list) and len(found) == 1 else [head]
    twins = [x for x in (tree.tables if is_head else pair[1:]) if x is not head]
    twins = [x for x in twins if x.value[1:3] == head.value[1:3] and not is_numbered(x.path)]
    note = None
    if is_head and head in tree.tables:
        tied = True
        if compare and not (declared or config.get("architectures")):
            note = f"No config.json confirms that {source} is tied. It has no other head."
    elif is_head and not tree.tables and declared:
        tied = True
    else:
        same = compare and declared is not False and (is_head or head in tree.tables)
        tied = same and any(np.array_equal(values, twin.value.read()) for twin in twins)
    of_tokens = is_head or head in tree.tables or names.is_named_head(head)
    return Identified(head.value, values, find.vocab_axis_of(tree, head), of_tokens, tied, note)
