"""Pairs the arrays of two optimizer states by their paths, although stages may have moved."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_GROUP = re.compile(r"inner_states/[^/]+/inner_state/")
_OUR_GROUP = re.compile(r"(?:^|(?<=/))inner_states/(body|head)/inner_state/")
_PLACE_IN_CHAIN = re.compile(r"(?:^|(?<=_state/))(\d+/)+")


def group_of(path: str) -> str | None:
    """The group of `with_paced_head` that holds an array, or None if it lies outside both."""
    return match[1] if (match := _OUR_GROUP.search(path)) else None


def _unwrapped(path: str) -> str:
    """The path that an array of the body would have without `with_paced_head` around it."""
    return _OUR_GROUP.sub("", path, count=1) if group_of(path) == "body" else path


def _by_role(paths: Iterable[str]) -> dict[str, list[str]]:
    """Groups paths by what stays the same when a stage moves out of the body.

    Such a move renumbers and nests the stages anew, but keeps their order, and so does each list.
    """
    found = defaultdict(list)
    for path in sorted(paths, key=lambda path: list(map(int, re.findall(r"\d+", path)))):
        own = _unwrapped(path)
        if group_of(path) == "head":  # The stages that move outside now wrap the head too.
            own = "inner_states/head/inner_state/" + _OUR_GROUP.split(path, 1)[-1]
        found[_PLACE_IN_CHAIN.sub("", own).replace("inner_state/", "")].append(path)
    return found


def sources(new: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, str]:
    """The old path of each new array that has one."""
    old_roles, same_role = _by_role(old), dict[str, str]()
    for role, paths in _by_role(new).items():
        if len(paths) == len(old_roles[role]):
            same_role.update(zip(paths, old_roles[role], strict=True))
    # A parameter's label may have changed, and its moments then move to the other group.
    in_any_group = {_GROUP.sub("*/", path): path for path, x in old.items() if np.ndim(x)}
    found = {}
    for path in new:
        relabelled = in_any_group.get(_GROUP.sub("*/", path))
        places = path, same_role.get(path), _unwrapped(path), relabelled
        if source := next((place for place in places if place in old), None):
            found[path] = source
    return found
