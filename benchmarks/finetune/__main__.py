"""Makes the fine-tuning runs that have no record, and prints each part's table.

Stop it at any time: only the run in progress is lost. Two processes may each take a setting.
Training needs `pip install '.[cli,finetune-study]'`.
"""

import argparse
import functools
import sys
from pathlib import Path

from benchmarks.finetune import figure, protocol, tables
from benchmarks.finetune.study import RECORDS, Study
from benchmarks.study.records import Records

PARTS = {
    "summary": tables.summary,
    **{name: functools.partial(tables.setting, name=name) for name in protocol.SETTINGS},
    "candidates": tables.candidates,
    "variants": tables.variants,
    "figure": figure.draw,
}


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    add("--stored", action="store_true", help="train nothing, and print what is recorded")
    add("--records", type=Path, default=RECORDS)
    flags = parser.parse_args(args)
    if unknown := set(flags.parts) - set(PARTS):
        parser.error(f"There is no part {unknown.pop()}. Choose from {', '.join(PARTS)}.")
    study = Study(Records(flags.records), flags.stored)
    for part in flags.parts or PARTS:
        PARTS[part](study)


if __name__ == "__main__":
    main(sys.argv[1:])
