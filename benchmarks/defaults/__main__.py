"""Makes the runs behind docs/defaults.md that have no record, and prints each part's table.

Stop it at any time: only the run in progress is lost. Several processes may each take a part.
"""

import argparse
import functools
import sys
from pathlib import Path

from benchmarks.defaults import protocol, tables
from benchmarks.defaults.study import RECORDS, Study
from benchmarks.study.records import Records

TABLES = {
    "fine-tuning": functools.partial(tables.fine_tuning, names=list(protocol.FINE_TUNING)),
    "lora": tables.lora,
    "bfloat16": tables.bfloat16,
    "added-tokens": tables.added_tokens,
    "pretraining": functools.partial(tables.pretraining, names=list(protocol.PRETRAINING)),
}
ROWS = {x: functools.partial(tables.fine_tuning, names=[x]) for x in protocol.FINE_TUNING}
ROWS |= {x: functools.partial(tables.pretraining, names=[x]) for x in protocol.PRETRAINING}


def main(args: list[str]) -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), TABLES | ROWS
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    add("--stored", action="store_true", help="train nothing, and print what is recorded")
    add("--records", type=Path, default=RECORDS)
    flags = parser.parse_args(args)
    if unknown := set(flags.parts) - set(parts):
        parser.error(f"There is no part {unknown.pop()}. Choose from {', '.join(parts)}.")
    for part in flags.parts or TABLES:
        parts[part](Study(Records(flags.records), flags.stored))


if __name__ == "__main__":
    main(sys.argv[1:])
