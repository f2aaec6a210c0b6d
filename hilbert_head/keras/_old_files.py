"""Finds the heads in a model that version 0.3.0 or 0.4.0 saved.

Those files hold no `Peers`. They have the heads' paths, and those of 0.4.0 have the heads'
positions among the variables that were trained.
"""

import re
from typing import Any

import keras
from keras.src.backend.common.global_state import get_global_attribute

from hilbert_head._model.finding.find import find_heads
from hilbert_head.keras._heads import Peers, Variables, read, tail


def by_name(paths: list[str], variables: Variables) -> list[keras.Variable]:
    """The variables that have these paths, or the obvious head if its layer was just renumbered."""
    named, obvious = _named(paths, variables), _obvious(paths, variables)
    if _same(named, obvious) or not _have_names(obvious, paths):
        return named
    return obvious if all(map(_has_the_latest_number, obvious)) else []


def guesses(
    paths: list[str], positions: list[Any] | None, variables: Variables
) -> list[tuple[list[keras.Variable], bool]]:
    """What else the heads may be, if the stored state fits, and whether the search agrees."""
    named, obvious = _named(paths, variables), _obvious(paths, variables)
    if positions is None:
        return [(x, x is obvious) for x in (named, obvious) if x and _have_names(x, paths)]
    if not all(i is not None and i < len(variables) for i in positions):
        return []
    placed = [variables[i] for i in positions]
    if any(x.ndim != 2 for x in placed) or not _have_names(placed, paths, levels=1):
        return []
    if not all(map(_may_have_been_called, placed, paths)):
        return []
    # These are the paths of a Functional or a Sequential model, whose layers keep their names.
    kept = all(re.fullmatch(r"(sequential(_\d+)?/)?[^/]+/[^/]+", path) for path in paths)
    if named and not _same(named, placed) and (kept or not _have_names(placed, paths)):
        return []
    return [(placed, _same(placed, obvious))]


def peers(heads: Variables, paths: list[str], variables: Variables) -> list[Peers] | None:
    """What the next file will hold. Numbers that outlasted this loading are taken to last."""
    numbered = _same(heads, _named(paths, variables))
    return [Peers.of(x, variables, numbered) for x in heads] or None


def _made_up_names() -> dict[str, int]:
    """How many layers of each kind Keras has named in this process."""
    return get_global_attribute("object_name_uids") or {}


def _has_the_latest_number(variable: keras.Variable) -> bool:
    latest = [f"{name}_{n - 1}".removesuffix("_0") for name, n in _made_up_names().items()]
    return tail(variable.path, numbered=True)[0] in latest


def _may_have_been_called(variable: keras.Variable, path: str) -> bool:
    """A name differs from the saved one only if Keras made it up."""
    same = tail(variable.path, numbered=True) == tail(path, numbered=True)
    return same or any(name in _made_up_names() for name in tail(variable.path))


def _named(paths: list[str], variables: Variables) -> list[keras.Variable]:
    found = [
        [x for x in variables if x.path == path]
        or [x for x in variables if tail(x.path, numbered=True) == tail(path, numbered=True)]
        for path in paths
    ]
    return [x for (x,) in found] if all(len(x) == 1 for x in found) else []


def _obvious(paths: list[str], variables: Variables) -> list[keras.Variable]:
    model = read(variables)
    try:
        heads = find_heads(model, None, call="")
    except ValueError:
        return []
    return [variables[model.leaves.index(x)] for x in heads] if len(heads) == len(paths) else []


def _have_names(heads: Variables, paths: list[str], levels: int = 2) -> bool:
    return [tail(x.path, levels) for x in heads] == [tail(path, levels) for path in paths]


def _same(first: Variables, second: Variables) -> bool:
    return list(map(id, first)) == list(map(id, second))
