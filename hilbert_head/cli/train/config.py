"""A run's settings, and reading them from TOML, YAML or JSON. The defaults suit the demo."""

import collections
import json
import math
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta, field

from hilbert_head.cli.files import InputError, read_text

HeadName = Literal["paced", "lean", "hilbert", "rownorm", "sinkhorn", "adamw", "muon"]
Count = Annotated[int, Meta(ge=1, lt=2**31)]
Size = Annotated[int, Meta(ge=1, le=2**20)]
Index = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[float, Meta(gt=0)]
Strength = Annotated[float, Meta(ge=0)]
Decay = Annotated[float, Meta(ge=0, lt=1)]
_MOST_ALIASES, _DEEPEST = 16, 100


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Model(Section, frozen=True):
    """The decoder."""

    layers: Size = 2
    width: Size = 64
    head_width: Count = 32
    """The width of one attention head."""
    remat: bool = False
    """Recompute each block in the backward pass, to save memory."""
    tied: bool = False
    """The embedding is the head too, and takes the head's optimizer."""
    soft_cap: Positive | None = None
    """Logits z become soft_cap · tanh(z / soft_cap)."""
    z_loss: Strength = 0.0
    """The weight of logsumexp(z)² in the gradient. Reported losses leave it out."""


class Muon(Section, frozen=True):
    """Nesterov Muon."""

    learning_rate: Positive = 0.01
    beta: Decay = 0.95
    weight_decay: Strength = 0.1


class MuonHead(Muon, frozen=True):
    """Nesterov Muon."""

    learning_rate: Positive = 0.04


class AdamW(Section, frozen=True):
    """AdamW."""

    learning_rate: Positive = 0.04
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Positive = 1e-10
    weight_decay: Strength = 0.1


class Paced(Section, frozen=True):
    """hilbert_head.paced. The learning rate is in AdamW's units."""

    learning_rate: Positive = 0.028
    clip: Positive | None = None
    """By default 1, or 8 without carry."""
    carry: bool = True
    beta: Decay | None = None
    """By default the library's, or none without carry."""
    weight_decay: Strength = 0.0
    relative_eps: Strength = 0.0


class Lean(Section, frozen=True):
    """hilbert_head.lean. The learning rate is in AdamW's units."""

    learning_rate: Positive = 0.028
    weight_decay: Strength = 0.0


class Hilbert(Section, frozen=True):
    """hilbert_head.hilbert. The learning rate is an update's diameter."""

    learning_rate: Positive = 0.28
    beta: Decay = 0.9
    max_shift: Strength = 0.1
    weight_decay: Strength = 0.0


class RowNorm(Section, frozen=True):
    """hilbert_head.rownorm. The learning rate is a row's norm."""

    learning_rate: Positive = 0.02
    beta: Decay = 0.95
    weight_decay: Strength = 0.0


class Sinkhorn(Section, frozen=True):
    """hilbert_head.sinkhorn. The learning rate is in AdamW's units."""

    learning_rate: Positive = 0.04
    beta: Decay = 0.95
    weight_decay: Strength = 0.0


class Mesh(Section, frozen=True):
    """How many devices each kind of parallelism spans."""

    data: Count | None = None
    """By default, all devices that the other two leave."""
    fsdp: Count = 1
    tensor: Count = 1


class Hosts(Section, frozen=True):
    """Multi-host start-up. Every host runs the same command."""

    detect: bool = False
    """Ask the cluster (a TPU pod, Slurm, Open MPI) for the three settings below."""
    coordinator: str | None = None
    """HOST:PORT of process 0."""
    count: Count = 1
    index: Index = 0


class Config(Section, frozen=True):
    head: HeadName = "paced"
    """The head's optimizer. Its settings are in the section of the same name."""
    data: tuple[str, ...] = ()
    """Text, tables of text or token shards, or folders of them. By default, Python's library."""
    validation_data: tuple[str, ...] = ()
    """By default, a twentieth of the data is held out."""
    text_column: str = "text"
    """Of JSON, CSV and Parquet files."""
    tokenizer: str | None = None
    """A Hugging Face name or a tokenizer.json. By default, a BPE is trained on the data."""
    end_token: str | None = None
    """What follows each document. By default, the one that the tokenizer's config names."""
    vocab_size: Annotated[int, Meta(ge=2, le=2**22)] = 4096
    """The size of the trained BPE, or of the shards' vocabulary. A named tokenizer overrides it."""
    token_dtype: Literal["uint8", "uint16", "uint32", "int64"] | None = None
    """Of headerless shards. By default uint16, or uint32 if the vocabulary needs it."""
    out: str | None = None
    """The run's folder, local or gs://. By default, a new one under runs/."""
    seed: Index = 0
    steps: Count = 400
    batch_size: Size = 16
    """Sequences a step, over all devices."""
    context: Size = 64
    accumulate: Count = 1
    """Split each batch into this many micro-batches."""
    loss_tokens: Count = 256
    """How many tokens' logits a device holds at once."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the forward and backward pass. Parameters and optimizer state stay in float32."""
    warmup: Decay = 0.1
    """The share of steps with a rising learning rate. A cosine then takes it to a tenth."""
    clip: Positive = 1.0
    """The largest global gradient norm."""
    eval_every: Count = 50
    eval_batches: Count = 16
    checkpoint_every: Index = 1000
    """The last step is saved too. 0 saves nothing."""
    model: Model = field(default_factory=Model)
    body: Muon = field(default_factory=Muon)
    embedding: AdamW = field(default_factory=AdamW)
    paced: Paced = field(default_factory=Paced)
    lean: Lean = field(default_factory=Lean)
    hilbert: Hilbert = field(default_factory=Hilbert)
    rownorm: RowNorm = field(default_factory=RowNorm)
    sinkhorn: Sinkhorn = field(default_factory=Sinkhorn)
    adamw: AdamW = field(default_factory=AdamW)
    muon: MuonHead = field(default_factory=MuonHead)
    mesh: Mesh = field(default_factory=Mesh)
    hosts: Hosts = field(default_factory=Hosts)


def flatten(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """("model.width", 64) and so on."""
    for key, value in msgspec.to_builtins(settings).items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def build(settings: Any, source: str = "the settings") -> Config:
    """A checked Config from a dict or another Config."""
    if isinstance(settings, dict):
        paths = [key for key in ("data", "validation_data") if isinstance(settings.get(key), str)]
        settings = settings | {key: [settings[key]] for key in paths}
    else:
        settings = msgspec.to_builtins(settings)
    try:
        # Lax, because YAML reads 3e-4 as a string.
        config = msgspec.convert(settings, Config, strict=False)
    except msgspec.ValidationError as error:
        problem = (
            str(error).replace("Object contains unknown field", "unknown key").replace("$.", "")
        )
        raise InputError(f"In {source}: {problem}. See hilbert-head train --help.") from error
    for key, value in flatten(config):
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"In {source}: {key} is {value}. Give a finite number.")
    return config


def check_consistent(config: Config) -> None:
    """The checks that span settings, which flags may still have put right after `build`."""
    model, hosts = config.model, config.hosts
    if model.width % model.head_width or model.head_width % 2:
        raise InputError(
            f"model.head_width is {model.head_width}. Make it an even divisor of model.width, "
            f"{model.width}."
        )
    if config.paced.beta and not config.paced.carry:
        raise InputError("paced.beta above 0 requires paced.carry. Make it 0, or set that.")
    if config.batch_size % config.accumulate:
        raise InputError(
            f"accumulate is {config.accumulate}. Make it divide batch_size, {config.batch_size}."
        )
    if hosts.index >= hosts.count or (hosts.count > 1) != bool(hosts.coordinator):
        raise InputError(
            "Give hosts.coordinator, a hosts.count above 1 and a hosts.index below it together, "
            "or use hosts.detect."
        )


def _shipped() -> dict[str, Path]:
    package = Path(__file__).parents[2]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return dict(pairs)


class _Yaml(yaml.SafeLoader):
    aliases = 0

    def fetch_alias(self) -> None:
        self.aliases += 1
        if self.aliases > _MOST_ALIASES:  # Each can double the size.
            raise ValueError(f"it has more than {_MOST_ALIASES} aliases")
        super().fetch_alias()

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        _without_repeats([(key.value, None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


# YAML 1.1 would read 0100 as octal, and 1:30 as 90.
_Yaml.add_constructor(
    "tag:yaml.org,2002:int", lambda _, x: int(x.value, 16 if "x" in x.value else 10)
)


def load(name: str | Path, **defaults: Any) -> Config:
    """Reads a config file, or the shipped config of that name. `defaults` fill in what it lacks."""
    path = Path(name).expanduser()
    if not path.is_file():
        if str(name) not in _shipped():
            raise InputError(f"No config {name}. Give a file, or one of: {', '.join(_shipped())}.")
        path = _shipped()[str(name)]
    text = read_text(path, 16 if path.suffix.lower() == ".json" else 1)
    try:
        match path.suffix.lower():
            case ".toml":
                if re.search(rf"^[ \t\[]*+([^.=#,\n]++\.){{{_DEEPEST}}}", text, re.MULTILINE):
                    raise RecursionError  # Its parser takes quadratic time over a dotted key.
                settings = tomllib.loads(text)
            case ".yaml" | ".yml":
                settings = yaml.load(text, _Yaml) or {}
            case ".json":
                settings = json.loads(text, object_pairs_hook=_without_repeats)
            case _:
                raise InputError(
                    f"Cannot tell the format of {path}. Name it .toml, .yaml or .json."
                )
    except RecursionError as error:
        raise InputError(
            f"{path} is nested over {_DEEPEST} levels deep. Is it a config?"
        ) from error
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"Cannot parse {path}: {' '.join(str(error).split())}.") from error
    return build(defaults | settings if isinstance(settings, dict) else settings, str(path))
