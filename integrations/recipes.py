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


def code(title: str) -> str:
    """The code in the first section whose title starts with `title`."""
    (block,) = re.findall(r"```python\n(.*?)```", _section(title), re.S)
    return block


def recipe(title: str, **names: Any) -> dict[str, Any]:
    """The names that a section's code leaves behind, if it starts with `names`."""
    names |= {"hh": hh, "optax": optax, "Any": Any, "__name__": __name__}
    exec(code(title), names)
    return names


def edited(function: Callable[..., Any], title: str) -> Callable[..., Any]:
    """A copy of a framework's `function`, with a section's code where the section says."""
    (anchor,) = re.findall(r"just before\s+`(.*?)`", _section(title))
    source = textwrap.dedent(inspect.getsource(function))
    (line,) = re.finditer(rf"^( *){re.escape(anchor)}$", source, re.M)
    source = source[: line.start()] + textwrap.indent(code(title), line[1]) + source[line.start() :]
    names = function.__globals__ | {"hh": hh}
    exec(source, names)
    return names[function.__name__]
