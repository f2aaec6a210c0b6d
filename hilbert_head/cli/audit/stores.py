"""Lists the tensors of a checkpoint, and reads one on demand. Nothing here unpickles."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
from etils import epath

from hilbert_head.cli import hub
from hilbert_head.cli.files import InputError, absolute, children, is_remote, read_object

_FLOATS = ("F16", "BF16", "F32", "F64", "float16", "bfloat16", "float32", "float64")
_OPTIMIZER = r"(^|[./])(opt_?state|optimizer_state|inner_states?|mu|nu|momentum|debt|trace)([./]|$)"
_NOT_READ = "Keras files, GGUF and pickled checkpoints are not read: convert those first."
_DEEPEST = 4  # Folders from a job's down to a saved tree.


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS


class Store(NamedTuple):
    entries: list[Entry]
    # If it is one shard of several: the other tensors' files, where an index names them.
    elsewhere: dict[str, str] | None = None


def is_numbered(name: str) -> bool:
    """Whether a tensor lies in a numbered layer, as a head and its table do not."""
    return re.search(r"[./]\d+[./]", name) is not None


def _read_tensor(path: Path, name: str) -> np.ndarray:
    with safetensors.safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def _entries(path: Path) -> list[Entry]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            kinds = {name: (tuple(x.get_shape()), x.get_dtype()) for name, x in slices.items()}
        return [Entry(k, *x, functools.partial(_read_tensor, path, k)) for k, x in kinds.items()]
    except safetensors.SafetensorError as error:
        remedy = "Download it again." if path.suffix == ".safetensors" else _NOT_READ
        raise InputError(f"{path} is not a whole safetensors file ({error}). {remedy}") from error


def _places(index: Path) -> dict[str, str]:
    places = read_object(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
        raise InputError(f"{index} has no readable weight_map. Download it again.")
    return places


def _lacks_shards(files: list[Path]) -> bool:
    counts = [re.search(r"\d+-of-(\d+)", path.name) for path in files]
    return any(int(count[1]) > len(files) for count in counts if count)


def safetensors_file(path: Path) -> Store:
    index = path.with_name(hub.INDEX)
    places = _places(index) if index.is_file() else {}
    if path.name in places.values():
        return Store(_entries(path), {k: file for k, file in places.items() if file != path.name})
    return Store(_entries(path), {} if _lacks_shards([path]) else None)


def safetensors_model(home: hub.Home, tensor: str | None) -> Store:
    if single := home.fetch(hub.SINGLE):
        return Store(_entries(single))
    if index := home.fetch(hub.INDEX):
        places = _places(index)
        named = {x for x in places if tensor and tensor.replace(".", "/") in x.replace(".", "/")}
        names = [name for name in places if name in named or not is_numbered(name)]
        entries = []
        for shard in sorted({places[name] for name in names or places}):
            if not (file := home.fetch(shard)):
                raise InputError(f"{home} lacks the shard {shard}. Download it again.")
            entries += _entries(file)
        if missing := set(names) - {entry.name for entry in entries}:
            raise InputError(f"The shards of {home} lack {min(missing)}. Download them again.")
        return Store(entries)
    if files := sorted(home.folder.glob("*.safetensors")):
        entries = [entry for file in files for entry in _entries(file)]
        return Store(entries, {} if _lacks_shards(files) else None)
    raise InputError(f"{home} holds no safetensors file or finished Orbax checkpoint. {_NOT_READ}")


def _is_finished(folder: Any) -> bool:
    """On a disk Orbax renames what it has finished. In a bucket it adds a file to it."""
    if is_remote(folder):
        return (folder / "commit_success.txt").exists()
    return folder.is_dir() and "-tmp" not in folder.name


def last_step(path: Any) -> Any:
    """The finished folder in `path` with the highest number, such as `checkpoint-500`, or None."""
    named = ((re.fullmatch(r"(?:\w+[_-])?(\d+)", x.name), x) for x in children(path))
    steps = {int(match[1]): x for match, x in named if match and _is_finished(x)}
    return steps[max(steps)] if steps else None


def orbax_trees(path: epath.Path, depth: int = _DEEPEST) -> list[epath.Path]:
    """The saved trees at `path`, or those of the last step below it."""
    if not depth or not path.is_dir():
        return []
    if (path / "_METADATA").exists():
        return [path] if not is_remote(path) or _is_finished(path) else []
    if found := orbax_trees(last_step(path) or path / "checkpoints", depth - 1):
        return found
    return [x for x in children(path) if _is_finished(x) and (x / "_METADATA").exists()]


def _orbax_entries(path: epath.Path, prefix: str) -> list[Entry]:
    import orbax.checkpoint as ocp  # It is slow to import.

    def attempt(call: Callable[[Any], Any]) -> Any:
        try:
            with ocp.PyTreeCheckpointer() as reader:
                return call(reader)
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise InputError(
                f"Cannot read {path} ({type(error).__name__}). Give an earlier checkpoint."
            ) from error

    tree = attempt(lambda reader: reader.metadata(absolute(path)).item_metadata.tree)

    def read(wanted: Any) -> np.ndarray:
        item = jax.tree.map(lambda x: 0 if x is wanted else ocp.PLACEHOLDER, tree)
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        args = ocp.args.PyTreeRestore(item, restore_args=as_numpy)
        found = jax.tree.leaves(attempt(lambda reader: reader.restore(absolute(path), args=args)))
        return next(x for x in found if isinstance(x, np.ndarray))

    return [
        Entry(
            # NNX stores its variables' boxes.
            prefix + jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value"),
            tuple(leaf.shape),
            str(leaf.dtype),
            functools.partial(read, leaf),
        )
        for path, leaf in jax.tree.leaves_with_path(tree)
        if getattr(leaf, "shape", None)
    ]


def orbax(trees: list[epath.Path]) -> Store:
    """The parameters. An optimizer's state repeats their names and shapes."""
    trees = [tree for tree in trees if not re.match("opt", tree.name)] or trees
    found = [x for t in trees for x in _orbax_entries(t, f"{t.name}/" * (len(trees) > 1))]
    found = [entry for entry in found if not re.search(_OPTIMIZER, entry.name)]
    return Store([entry for entry in found if not re.match("optimizer[./]", entry.name)] or found)
