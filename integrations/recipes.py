"""Runs the text of docs/codebases.md, so that what is checked is what a reader copies."""

import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optax

import hilbert_head as hh

PAGE = Path(__file__).parents[1] / "docs/codebases.md"


def _section(title: str) -> str:
    return PAGE.read_text().split(f"\n## {title}")[1].split("\n## ")[0]


def code(title: str, rule: str) -> str:
    """The code for "lean" or "paced" in the first section whose title starts with `title`."""
    blocks = re.findall(r"```python\n(.*?)```", _section(title), re.S)
    (block,) = (x for x in blocks if rule in x)
    return block


def recipe(title: str, rule: str, **names: Any) -> dict[str, Any]:
    """The names that a section's code leaves behind, if it starts with `names`."""
    names |= {"hh": hh, "optax": optax, "Any": Any, "__name__": __name__}
    exec(code(title, rule), names)
    return names


def edited(function: Callable[..., Any], title: str, rule: str) -> Callable[..., Any]:
    """A copy of a framework's `function`, changed as a section says."""
    source = textwrap.dedent(inspect.getsource(function))
    if rule == "lean":
        ((old, new),) = re.findall(r"replace `(.*?)` with `(.*?)`", _section(title))
        assert source.count(old) == 1
        source = source.replace(old, new)
    else:
        (anchor,) = re.findall(r"just before\s+`(.*?)`", _section(title))
        (line,) = re.finditer(rf"^( *){re.escape(anchor)}$", source, re.M)
        added = textwrap.indent(code(title, rule), line[1])
        source = source[: line.start()] + added + source[line.start() :]
    names = function.__globals__ | {"hh": hh}
    exec(source, names)
    return names[function.__name__]
