"""Finished runs, one JSON line each, keyed by everything that decides them."""

import hashlib
import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hilbert_head.cli.files import write_whole

Record = dict[str, Any]
RESULTS = Path(__file__).parents[1] / "results" / "study.jsonl"


class MissingRunError(LookupError):
    """A run has no record, and training is off."""


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    found = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return found.stdout.strip() or "unknown"


class Records:
    """A line's `run` says what was asked for, and its `source` on which tokens and programs.

    Its `commit` names code that makes those programs, so that the run can be repeated after the
    library has changed.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.used = path, dict[str, Record]()

    def _lines(self) -> list[Record]:
        return (
            list(map(json.loads, self.path.read_text().splitlines())) if self.path.exists() else []
        )

    def get(self, run: Record, source: Record | None, make: Callable[[], Record]) -> Record:
        """Makes the record if there is none. With no `source`, takes the newest and makes none."""
        key = {"run": run} if source is None else {"run": run, "source": source}
        found = [line for line in self._lines() if all(line[k] == key[k] for k in key)]
        if not found:
            if source is None:
                raise MissingRunError(run)
            found = [key | {"commit": _commit()} | make()]
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write(json.dumps(found[0]) + "\n")
        self.used[short_hash(run)] = found[-1]
        return found[-1]

    def keep_only_used(self) -> None:
        write_whole(self.path, "".join(json.dumps(x) + "\n" for x in self.used.values()).encode())
