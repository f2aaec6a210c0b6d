"""What every study runs on: it keeps finished runs, one JSON line each, and makes the missing."""

import dataclasses
import hashlib
import json
import math
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hilbert_head.cli.files import cache_folder, write_whole

Record = dict[str, Any]
# Part of the source of every run of ours. Change it with any change to a rule's results.
RULES = {"rules": "0.5.0"}
RECORDS = Path(__file__).with_name("records")


class MissingRunError(LookupError):
    """A run has no record, and training is off."""


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    found = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return found.stdout.strip() or "unknown"


@dataclasses.dataclass
class Runner:
    """A line's `run` says what was asked for, and its `source` on which tokens and rules.

    Its `commit` names the code that made it, so that it can be repeated after a change.

    Attributes:
        folder: It has one file of records for each study.
        stored: Whether to train nothing, and take a record whatever its source.
        deadline: The `time.monotonic()` at which a long run saves itself in `work` and stops.
        shards: Token shards, for the setting that needs an accelerator.
    """

    folder: Path = RECORDS
    stored: bool = False
    deadline: float = math.inf
    work: Path = dataclasses.field(default_factory=lambda: cache_folder() / "study")
    shards: tuple[str, ...] = ()
    used: dict[Path, dict[str, Record]] = dataclasses.field(default_factory=dict)

    def get(
        self, study: str, run: Record, source: Callable[[], Record], make: Callable[[], Record]
    ) -> Record:
        """The newest record of `run` whose source has all that `source()` gives, or a new one."""
        path, wanted = self.folder / f"{study}.jsonl", {} if self.stored else source()
        lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        found = [x for x in lines if x["run"] == run and x["source"] | wanted == x["source"]]
        if not found and self.stored:
            raise MissingRunError(run)
        if not found:
            start = time.monotonic()
            found = [{"run": run, "source": wanted, "commit": _commit()} | make()]
            print(
                f"{run}: {found[0]['loss']:.4f}, {time.monotonic() - start:.0f} s", file=sys.stderr
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as file:
                file.write(json.dumps(found[0]) + "\n")
        self.used.setdefault(path, {})[short_hash(run)] = found[-1]
        return found[-1]

    def keep_only_used(self) -> None:
        for path, records in self.used.items():
            write_whole(path, "".join(json.dumps(x) + "\n" for x in records.values()).encode())
