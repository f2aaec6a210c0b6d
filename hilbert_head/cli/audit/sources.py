"""From what the user names to a head's rows, or to the difference of two."""

import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from tokenizers import Tokenizer

from hilbert_head.cli import hub
from hilbert_head.cli.audit import stores
from hilbert_head.cli.audit.identify import Identified, identify, setting
from hilbert_head.cli.files import InputError, is_remote, map_npy, printable


class StoredHead(NamedTuple):
    rows: np.ndarray  # (V, d), in at least float32, without padding.
    tensor: str
    vocab_axis: int
    tied: bool
    padding: int
    tokenizer: Tokenizer | None
    model_type: Any


def _from_npy(path: Path) -> Identified:
    values = map_npy(path)
    if values.dtype.kind not in "fiu":
        raise InputError(f"{path} holds {values.dtype}. Save it as float32.")
    # One row a token is the convention. A wide matrix may well break it.
    axis = 0 if values.ndim == 2 and len(values) >= values.shape[1] else None
    entry = stores.Entry(path.name, values.shape, "float32", lambda: values)
    return Identified(entry, values, axis, of_tokens=True, tied=False)


def _is_hub_id(source: str) -> bool:
    path = Path(source)
    named = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) is not None
    local = path.suffix in (".npy", ".safetensors") or ("/" in source and path.parent.is_dir())
    return named and not local and not path.exists()


def _open(home: hub.Home, tensor: str | None) -> tuple[Identified, hub.Home | None, dict[str, Any]]:
    """The matrix, where its tokenizer may be, and its model's config."""
    path = home.folder
    if home.revision and not _is_hub_id(home.source):
        raise InputError(f"{home.source} is a path, so it has no revision. Give a Hugging Face id.")
    remote = is_remote(home.source)
    if trees := stores.orbax_trees(epath.Path(str(home) if remote else path)):
        parents = [] if remote else Path(trees[0]).resolve().parents[:3]
        runs = [x for x in parents if (x / "run.json").is_file()]
        found = identify(stores.orbax(trees), {}, str(home), tensor, compare=False)
        return found, hub.Home(str(runs[0])) if runs else None, {}
    if not any(path.glob("*.safetensors*")) and (step := stores.last_step(path)):
        return _open(hub.Home(str(step)), tensor)
    if (path / "run.json").is_file():
        raise InputError(f"{path} has no checkpoint. Train with --checkpoint-every above 0.")
    if not path.exists() and not _is_hub_id(home.source):
        raise InputError(f"{home} does not exist. Give a file, a folder or a Hugging Face id.")
    folder = hub.Home(str(path.parent)) if path.is_file() else home
    if path.is_file() and path.suffix.lower() == ".npy":
        return _from_npy(path), folder, {}
    if path.is_file() and path.name != hub.INDEX:
        store = stores.safetensors_file(path)
    else:
        store = stores.safetensors_model(folder, tensor)
    config = folder.settings("config.json")
    return identify(store, config, str(home), tensor, compare=True), folder, config


def _tokens(name: str, rows: int, config: dict[str, Any], tokenizer: Tokenizer | None) -> int:
    """How many rows are tokens. The rest are padding."""
    promised = setting(config, "decoder_vocab_size") or setting(config, "vocab_size")
    known = hub.vocabulary(tokenizer) if tokenizer else rows
    if isinstance(promised, int) and rows < promised:
        raise InputError(
            f"{name} has {rows} rows, but config.json has a vocab_size of {promised}, so it is "
            f"only a part of a head. Merge the parts, or pass --vocab-size {rows}."
        )
    if rows - known > max(rows / 8, 128):
        print(
            f"The tokenizer has {known} tokens, too few for {rows} rows to be padded from. All are "
            "measured: --vocab-size changes that.",
            file=sys.stderr,
        )
        return rows
    return min(rows, known)


def load(
    home: hub.Home, tensor: str | None, vocab_axis: int | None, vocab_size: int | None
) -> StoredHead:
    matrix, folder, config = _open(home, tensor)
    name, shape = matrix.entry.name, matrix.values.shape
    axis = matrix.vocab_axis if vocab_axis is None else vocab_axis % 2
    if len(shape) != 2 or 0 in shape:
        raise InputError(f"{name} has shape {shape}. Give a non-empty matrix of rank 2.")
    if axis is None:
        raise InputError(
            f"Cannot tell which axis of {name} {shape} is the vocabulary. Pass --vocab-axis 0 for "
            f"{shape[0]} tokens, or 1 for {shape[1]}."
        )
    file = folder.fetch("tokenizer.json", or_above=True) if folder and matrix.of_tokens else None
    tokenizer = hub.read_tokenizer(file) if file else None
    if vocab_size is None:
        vocab_size = _tokens(name, shape[axis], config if matrix.of_tokens else {}, tokenizer)
    if not 0 < vocab_size <= shape[axis]:
        raise InputError(f"{name} has {shape[axis]} rows. Give a --vocab-size from 1 to that.")
    dtype = "float64" if matrix.values.dtype.itemsize > 4 else "float32"
    rows = np.ascontiguousarray((matrix.values.T if axis else matrix.values)[:vocab_size], dtype)
    if len(bad := np.flatnonzero(~np.isfinite(rows).all(axis=1))):
        raise InputError(
            f"{len(bad)} rows of {name} are not finite, the first being token {bad[0]}. Inspect an "
            "earlier checkpoint."
        )
    if matrix.note:
        print(printable(matrix.note), file=sys.stderr)
    padding = shape[axis] - vocab_size
    return StoredHead(rows, name, axis, matrix.tied, padding, tokenizer, config.get("model_type"))


def _share_nothing(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether the centred heads are no better aligned than chance, as those of two seeds are."""
    a, b = (x[:: max(len(x) // 8192, 1)].astype(np.float64) for x in (a, b))
    a, b = a - a.mean(axis=0), b - b.mean(axis=0)
    chance = np.clip(4 / a.size**0.5, 0.02, 0.2)
    return bool(np.vdot(a, b) < chance * np.linalg.norm(a) * np.linalg.norm(b))


def difference(before: StoredHead, after: StoredHead) -> StoredHead:
    """Two .npy files are subtracted whatever they hold."""
    both = before, after
    count = min(len(x.rows) for x in both)  # Only one may have a tokenizer to show its padding.
    shapes = [(len(x.rows) + x.padding, x.rows.shape[1]) for x in both]
    tokens = [[x.tokenizer.id_to_token(i) for i in range(count)] for x in both if x.tokenizer]
    bare = all(x.tensor.lower().endswith(".npy") for x in both)
    if shapes[0] != shapes[1]:
        reason = f"have shapes {shapes[0]} and {shapes[1]}"
    elif before.model_type and after.model_type and before.model_type != after.model_type:
        reason = f"are of different models, {before.model_type} and {after.model_type}"
    elif tokens and tokens[0] != tokens[-1]:
        reason = "have different tokenizers"
    elif not bare and _share_nothing(before.rows[:count], after.rows[:count]):
        reason = "are unrelated: they are no more alike than chance"
    else:
        return after._replace(
            rows=after.rows[:count] - before.rows[:count],
            padding=shapes[0][0] - count,
            tokenizer=after.tokenizer or before.tokenizer,
        )
    raise InputError(f"The heads {reason}. Give two checkpoints of one model.")
