"""Keeps a second run out of a live run's folder."""

import contextlib
import threading
import time
from collections.abc import Iterator

import filelock
from etils import epath

from hilbert_head.cli.files import InputError, is_remote, write_whole

_RENEWAL, _LEASE = 20, 90  # Seconds.


@contextlib.contextmanager
def _lease(file: epath.Path) -> Iterator[None]:
    """A bucket has no locks, so a live run keeps writing the time to a file."""
    if file.exists() and (left := float(file.read_text()) + _LEASE - time.time()) > 0:
        raise InputError(
            f"{file.parent} is in use by another run. If that one was killed, wait {left:.0f} s."
        )
    write_whole(file, str(time.time()).encode())
    done = threading.Event()

    def renew() -> None:
        while not done.wait(_RENEWAL):
            with contextlib.suppress(InputError):  # The next try is in good time.
                write_whole(file, str(time.time()).encode())

    (thread := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(Exception):  # The lease runs out by itself.
            file.unlink()


def hold(folder: epath.Path) -> contextlib.AbstractContextManager:
    if is_remote(folder):
        return _lease(folder / ".lock")
    try:  # The system frees this lock when its process ends, however that happens.
        return filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(
            f"{folder} is in use by another run. Stop that one, or give another --out."
        ) from error
