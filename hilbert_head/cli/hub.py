"""Files from a local folder or from the Hugging Face Hub."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors
from tokenizers import Tokenizer

from hilbert_head.cli.files import InputError, printable, read_object, read_text

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


def _is_absent(error: Exception) -> bool:
    if isinstance(error, errors.LocalEntryNotFoundError):
        # No network, unless a mirror sent a 404 without the Hub's own error header.
        cause = error.__cause__
        return isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
    return isinstance(error, errors.EntryNotFoundError)


def _inside(*levels: str | None) -> str:
    return "/".join(filter(None, levels))


class Home(NamedTuple):
    """A folder or a Hub repository, or a subfolder of either."""

    source: str
    revision: str | None = None
    subfolder: str | None = None

    def __str__(self) -> str:
        return _inside(self.source, self.subfolder) + f"@{self.revision}" * bool(self.revision)

    @property
    def folder(self) -> Path:
        return Path(self.source, self.subfolder or "").expanduser()

    def _is_cached(self, name: str) -> bool:
        path = _inside(self.subfolder, name)
        found = huggingface_hub.try_to_load_from_cache(self.source, path, revision=self.revision)
        return isinstance(found, str)

    def fetch(self, name: str, *, or_above: bool = False) -> Path | None:
        """The file `name`, or None if there is none. With `or_above`, outside the subfolder too."""
        places = [_inside(self.subfolder, name), *[name] * (or_above and bool(self.subfolder))]
        return next(filter(None, map(self._fetch, places)), None)

    def _fetch(self, name: str) -> Path | None:
        if (root := Path(self.source).expanduser()).is_dir():
            return root / name if (root / name).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.source, name, revision=self.revision))
        except Exception as error:  # The client raises its own, its HTTP library's and OSError.
            if _is_absent(error):
                return None
            offline = isinstance(error, errors.LocalEntryNotFoundError)
            if offline and any(map(self._is_cached, (INDEX, SINGLE, "tokenizer.json"))):
                if not name.endswith((INDEX, SINGLE)):
                    print(printable(f"Offline, and the cache has no {name}."), file=sys.stderr)
                return None
            raise InputError(
                f"{self} is no local path, and the Hugging Face Hub did not serve it "
                f"({type(error).__name__}). Check the name, the network and your access."
            ) from error

    def settings(self, name: str) -> dict[str, Any]:
        """What a JSON file holds, or nothing if there is no such file."""
        return read_object(path) if (path := self.fetch(name)) else {}


def read_tokenizer(path: Path) -> Tokenizer:
    text = read_text(path, 256)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{path} is not a tokenizer ({error}). Give a tokenizer.json.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def load_tokenizer(source: str) -> Tokenizer:
    """From a tokenizer.json, a folder that holds one, or a Hub repository."""
    local = Path(source).expanduser()
    path = local if local.is_file() else Home(source).fetch("tokenizer.json")
    if path is None:
        raise InputError(f"{source} has no tokenizer.json. Name a model or folder that has one.")
    return read_tokenizer(path)


def vocabulary(tokenizer: Tokenizer) -> int:
    return max(tokenizer.get_vocab().values(), default=-1) + 1
