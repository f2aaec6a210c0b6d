"""The `hilbert-head` command. Each subcommand is imported only when it runs."""

import importlib
import logging
import sys

from hilbert_head import __version__
from hilbert_head.cli.files import InputError, PreemptedError, printable

_COMMANDS = {
    "train": ("train.commands", "Train a language model with one head optimizer."),
    "compare": ("train.commands", "Train with each head optimizer, and compare them."),
    "inspect": ("audit.command", "Show the geometry of a checkpoint's head."),
}
_USAGE = "usage: hilbert-head COMMAND [--help] | --version\n\n" + "\n".join(
    f"  {name:9}{summary}" for name, (_, summary) in _COMMANDS.items()
)


def _fail(message: object) -> int:
    print("hilbert-head: " + printable(" ".join(str(message).splitlines())), file=sys.stderr)
    return 1


def _quiet_storage() -> None:
    """After a failed write, Orbax and TensorStore would print a traceback for each array."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)

    def report(lost: "sys.UnraisableHookArgs") -> None:
        if str(lost.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(lost)

    sys.unraisablehook = report


def main(args: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if args is None else args) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"hilbert-head {__version__}" if name == "--version" else _USAGE)
        return 0
    if name not in _COMMANDS:
        return _fail(f"There is no command {name!r}. Choose from {', '.join(_COMMANDS)}.")
    try:
        module = importlib.import_module(f"hilbert_head.cli.{_COMMANDS[name][0]}")
    except Exception as error:  # A mismatch of versions can raise any kind of error.
        return _fail(
            f"A dependency is missing, or does not fit another ({type(error).__name__}: {error}). "
            "Install the cli extra: in a clone of the project, run pip install '.[cli]'."
        )
    _quiet_storage()
    try:
        getattr(module, name)(rest)
    except PreemptedError as error:
        _fail(error)
        return 143
    except (InputError, OSError) as error:
        return _fail(error)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _fail(f"Out of memory. {error!s:.200} Use smaller sizes, or a larger machine.")
    except KeyboardInterrupt:
        _fail("Interrupted.")
        return 130
    return 0
