"""Makes the runs that have no record, and prints each part's table. Stop it at any time.

On an accelerator, repeat this until it ends with status 0:

    python -m studies large --data SHARDS --minutes 8
"""

import argparse
import functools
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax

from hilbert_head.cli.files import InputError, cache_folder
from studies import lean
from studies.fine_tuning import figure as fine_tuning_figure
from studies.fine_tuning import protocol as fine_tuning_protocol
from studies.fine_tuning import tables as fine_tuning
from studies.pretraining import batches, figures, protocol, tables
from studies.pretraining.runs import OutOfTimeError
from studies.pretraining.study import Study
from studies.runner import RECORDS, Runner

_PRETRAINING = {
    "pretraining": tables.summary,
    "reproduced": tables.reproduced,
    **{name: functools.partial(tables.setting, name=name) for name in protocol.SETTINGS},
    "rates": tables.rates,
    "ablations": tables.ablations,
    "precision": tables.precision,
    "failures": tables.failures,
    "refit": tables.refit,
    "pretraining-figure": figures.draw,
    "batches": batches.by_batch,
    "batches-long": batches.long_run,
    "batches-figure": batches.draw,
}
_FINE_TUNING: dict[str, Callable[[Runner], None]] = {
    **{x: functools.partial(fine_tuning.setting, name=x) for x in fine_tuning_protocol.SETTINGS},
    "fine-tuning": fine_tuning.summary,
    "targets": fine_tuning.targets,
    "wider": fine_tuning.wider,
    "turns": fine_tuning.turns,
    "starts": fine_tuning.starts,
    "epsilon": fine_tuning.epsilon,
    "fine-tuning-figure": fine_tuning_figure.draw,
}
PARTS: dict[str, Callable[[Runner], None]] = _FINE_TUNING | {
    name: lambda runner, part=part: part(Study(runner)) for name, part in _PRETRAINING.items()
}
PARTS |= {
    "lean-bfloat16": lean.bfloat16,
    "lean-ablations": lean.ablations,
    "lean-forms": lean.forms,
}


def main(args: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    add("--stored", action="store_true", help="train nothing, and print what is recorded")
    add("--data", nargs="+", default=[], help="GPT-2 token shards, for the large setting")
    add("--minutes", type=float, default=math.inf, help="then save, and end with status 75")
    add("--records", type=Path, default=RECORDS, help="the folder of records")
    add("--work", type=Path, default=cache_folder() / "study", help="for an unfinished run")
    add("--prune", action="store_true", help="drop the records that no table uses")
    flags = parser.parse_args(args)
    if unknown := set(flags.parts) - set(PARTS):
        parser.error(f"There is no part {unknown.pop()}. Choose from {', '.join(PARTS)}.")
    if flags.prune and (flags.parts or not flags.stored):
        parser.error("--prune looks at every table. Give it with --stored, and no part.")
    deadline = time.monotonic() + 60 * flags.minutes
    runner = Runner(flags.records, flags.stored, deadline, flags.work, tuple(flags.data))
    try:
        for part in flags.parts or [x for x in PARTS if x != "large" or flags.data or flags.stored]:
            PARTS[part](runner)
    except OutOfTimeError:
        print("\nOut of time. The same command goes on from here.", file=sys.stderr)
        return 75
    except InputError as error:
        parser.error(str(error))
    if flags.prune:
        runner.keep_only_used()
    return 0


if __name__ == "__main__":
    jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    sys.exit(main(sys.argv[1:]))
