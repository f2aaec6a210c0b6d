"""Local copies of data in a bucket. A batch is many small reads, which a bucket serves slowly."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

from etils import epath

from hilbert_head.cli.files import InputError, cache_folder, children, printable


def _copy(remote: epath.Path, local: Path) -> None:
    if remote.is_dir():
        names = {child.name for child in children(remote)}
        local.mkdir(parents=True, exist_ok=True)
        for old in local.iterdir():
            if old.name not in names and not old.name.startswith("."):
                shutil.rmtree(old) if old.is_dir() else old.unlink()
        for name in sorted(names):
            _copy(remote / name, local / name)
        return
    facts = remote.stat()
    stamp = int(facts.mtime or 0)
    if local.is_file() and (local.stat().st_size, local.stat().st_mtime) == (facts.length, stamp):
        return
    print(printable(f"Copying {remote} to {local}"), file=sys.stderr)
    local.parent.mkdir(parents=True, exist_ok=True)
    draft = local.with_name(f".{os.getpid()}.tmp")
    try:
        with remote.open("rb") as source, draft.open("wb") as copy:
            shutil.copyfileobj(source, copy, 1 << 24)
        os.utime(draft, (stamp, stamp))
        draft.replace(local)
    finally:
        draft.unlink(missing_ok=True)


def mirror(url: str) -> Path:
    """The file or folder at `url`, fetched again wherever its size or time has changed."""
    scheme, _, inside = url.partition("://")
    if scheme != "gs" or ".." in inside.split("/"):
        raise InputError(f"Cannot read {url}. Give a local path, or a plain gs:// URL.")
    bucket, _, path = inside.partition("/")
    local = cache_folder() / "buckets" / hashlib.sha256(bucket.encode()).hexdigest()[:8] / path
    try:
        _copy(epath.Path(url), local)
    except Exception as error:  # The client and its credentials raise many kinds.
        raise InputError(
            f"Cannot copy {url} ({type(error).__name__}: {error}). Check the URL, your access and "
            "the free disk, and that gcsfs is installed."
        ) from error
    return local
