"""python -m benchmarks.study [PART ...]

Makes the runs that study.jsonl lacks, and prints each part's table. Stop it at any time: it goes on
from the last finished run. Processes that are given different parts can run side by side.
"""

import argparse
from pathlib import Path

import jax

from benchmarks.study.protocol import Study
from benchmarks.study.tables import PARTS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default: {' '.join(PARTS)}")
parser.add_argument("--no-train", action="store_true", help="fail where a run is missing")
flags = parser.parse_args()
if unknown := set(flags.parts) - set(PARTS):
    parser.error(f"There is no part {unknown.pop()}. Choose from {', '.join(PARTS)}.")

# Runs that differ only in their seed share all of their compiled code.
jax.config.update("jax_compilation_cache_dir", str(Path.home() / ".cache/hilbert-head/compiled"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for part in flags.parts or PARTS:
    PARTS[part](Study(train=not flags.no_train))
