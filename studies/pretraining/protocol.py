"""The study's settings, arms, grids and seeds. They were fixed before the first report run."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from hilbert_head.cli.train import config as configs

Options = dict[str, float]
TUNING_SEED, FIRST_REPORT_SEED = 0, 11  # Seeds before the second are scored on the tuning text.


class Axis(NamedTuple):
    """An option's grid. A search starts at `values[start]`, and looks to the right first."""

    name: str
    values: tuple[float, ...]
    start: int = 0


@dataclasses.dataclass(frozen=True)
class Arm:
    """A head optimizer of `heads.py`, and how its options are chosen.

    An arm is tuned from `factor` times the setting's first rate and along `axes`, unless it has a
    `source`. Then it takes the rate of that tuned arm, and has no tuning runs of its own.
    """

    title: str
    head: str
    axes: tuple[Axis, ...] = ()
    fixed: Mapping[str, float] = dataclasses.field(default_factory=dict)
    factor: float = 1.0
    source: str | None = None
    budgets: int = 1  # How many times the setting's budget of tuning runs it gets.


_B1 = Axis("b1", (0.9, 0.6, 0.3, 0.0), 2)
_B2 = Axis("b2", (0.999, 0.99, 0.95))
_EPS = Axis("eps", (1e-10, 1e-8, 1e-6))
_DECAY = Axis("weight_decay", (0.0, 0.1, 0.3))
_MOMENTUM = Axis("beta", (0.95, 0.9, 0.8, 0.6), 1)
_ADAM = (_B1, _DECAY, _B2, _EPS)
_PACED = (Axis("clip", (0.5, 1.0, 2.0, 4.0), 1), _DECAY, Axis("beta", (0.0, 0.4, 0.7), 1))
# A fixed diameter, in units of paced's at the peak of the setting's first rate: 2 · √d · rate.
_LIMIT = Axis("limit", (0.25, 0.5, 1.0, 2.0), 2)
_SHIFT = {"max_shift": 0.1}

ARMS = {
    "adamw": Arm("AdamW, tuned", "adamw", _ADAM),
    "lean": Arm("`lean` at AdamW's learning rate", "lean", source="adamw"),
    "paced": Arm("`paced` at AdamW's learning rate", "paced", source="adamw"),
    "stateless": Arm("`paced(carry=False)` at AdamW's learning rate", "stateless", source="adamw"),
    "paced-tuned": Arm("`paced`, tuned", "paced", _PACED),
    "usual": Arm("AdamW (0.9, 0.95)", "adamw", (_DECAY, _EPS), {"b1": 0.9, "b2": 0.95}),
    "limited": Arm("AdamW, then `limit_diameter`", "limited", (_LIMIT, *_ADAM)),
    "soap": Arm("One-sided SOAP", "soap", _ADAM),
    "hilbert": Arm("`hilbert`", "hilbert", (_MOMENTUM, _DECAY), _SHIFT, factor=10),
    "chain": Arm("The README's chain at AdamW's learning rate", "chain", source="adamw"),
    "rownorm": Arm("`rownorm`", "rownorm", (_MOMENTUM, _DECAY), factor=0.7),
    "muon": Arm("Muon", "muon", (_MOMENTUM, _DECAY), factor=1.4),
}
MAIN = "adamw", "lean", "paced"
EMULATED = {
    "as-on-gpu": Arm("`paced`, with a GPU's 16-bit products", "as_on_gpu", source="adamw"),
    "as-on-tpu": Arm("`paced`, with a TPU's 16-bit products", "as_on_tpu", source="adamw"),
}
ABLATIONS = {
    f"shift-{shift}": Arm(f"`max_shift={shift}`", "hilbert", (), {"max_shift": shift}, 1, "hilbert")
    for shift in (0.0, 0.3)
}

# The large-batch test. Users give ours the learning rate of whichever AdamW they have.
_NO_DECAY = {"weight_decay": 0.0, "eps": 1e-10}
_WIDER_B1 = Axis("b1", (0.95, 0.9, 0.8, 0.6, 0.3, 0.0), 3)
BY_BATCH = {
    "retuned": Arm("AdamW, β1 tuned", "adamw", (_WIDER_B1,), _NO_DECAY, budgets=3),
    "standard": Arm("AdamW (0.9, 0.95)", "adamw", (), _NO_DECAY | {"b1": 0.9, "b2": 0.95}),
    "lean-as-retuned": Arm("`lean`, in place of the β1-tuned one", "lean", source="retuned"),
    "as-retuned": Arm("`paced`, in place of the β1-tuned one", "paced", source="retuned"),
    "as-standard": Arm("`paced`, in place of AdamW (0.9, 0.95)", "paced", source="standard"),
    "sinkhorn": Arm("`sinkhorn`, tuned", "sinkhorn", factor=2),
}
MAIN_BY_BATCH = "retuned", "lean-as-retuned", "as-retuned"


@dataclasses.dataclass(frozen=True)
class Setting:
    """`config` has the trainer's keys. `rate` is where a search for AdamW's rate starts."""

    title: str
    text: str
    config: Mapping[str, Any]
    rate: float
    budget: int = 10  # Tuning runs for each tuned arm.
    seeds: tuple[int, ...] = (11, 12, 13, 14, 15)
    arms: tuple[str, ...] = (*MAIN, "soap")
    eval_tokens: int = 2**17

    def build(self, **changes: Any) -> configs.Config:
        nested: dict[str, Any] = {}
        for key, value in {**self.config, **changes}.items():
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
        return configs.build(nested)


# `accumulate` changes no result. It keeps a micro-batch in a CPU's cache.
_CODE = {
    "vocab_size": 4096, "steps": 400, "batch_size": 16, "context": 64, "accumulate": 8,
    "model.layers": 2, "model.width": 64, "model.head_width": 32,
    "body.learning_rate": 0.01, "embedding.learning_rate": 0.04,
}  # fmt: skip
_PROSE = _CODE | {
    "vocab_size": 8192, "steps": 300, "accumulate": 4, "model.width": 128, "model.head_width": 64,
    "body.learning_rate": 0.005, "embedding.learning_rate": 0.02,
}  # fmt: skip
_DENSE = _CODE | {"vocab_size": 512, "batch_size": 64, "accumulate": 32}
_CAPPED = _CODE | {"model.soft_cap": 30, "model.z_loss": 1e-4}
_WIDE = _PROSE | {"steps": 200, "accumulate": 1, "model.layers": 1, "model.width": 512}
_LARGE = {
    "vocab_size": 50257, "steps": 2000, "batch_size": 64, "context": 512, "loss_tokens": 8192,
    "dtype": "bfloat16", "model.layers": 6, "model.width": 512, "model.head_width": 64,
    "body.learning_rate": 0.008, "embedding.learning_rate": 0.004,
}  # fmt: skip
_BATCH = {
    "vocab_size": 2048, "steps": 200, "context": 32,
    "model.layers": 1, "model.width": 32, "model.head_width": 16,
    "body.learning_rate": 0.02, "embedding.learning_rate": 0.08,
}  # fmt: skip
_THREE = (11, 12, 13)
_LONG_ARMS = (*MAIN, "usual")


def _by_batch(title: str, rate: float, tokens: int, **changes: int) -> Setting:
    config = _BATCH | {"batch_size": tokens // 32, "accumulate": tokens // 128} | changes
    return Setting(title, "kernel", config, rate, 5, _THREE, tuple(BY_BATCH), 2**18)


SETTINGS = {
    "code": Setting("Code", "code", _CODE, 0.028, arms=tuple(ARMS)),
    "prose": Setting("Prose", "prose", _PROSE, 0.01),
    "dense": Setting("Dense", "code", _DENSE, 0.02),
    "long": Setting("Long", "code", _CODE | {"steps": 1600}, 0.02, 8, _THREE, _LONG_ARMS),
    "tied": Setting("Tied", "code", _CODE | {"model.tied": True}, 0.028),
    "capped": Setting("Soft-capped", "code", _CAPPED, 0.028),
    "wide": Setting("Wide", "prose", _WIDE, 0.0025, 7, _THREE, MAIN, 2**16),
    "large": Setting("Large", "shards", _LARGE, 0.004, 8, _THREE, eval_tokens=2**21),
}
BATCH_SIZES = {
    f"batch-{size}k": _by_batch(f"{size}k", rate, 1024 * size)
    for size, rate in ((1, 0.04), (4, 0.056), (16, 0.08), (64, 0.08))
}
# A run takes minutes here, so there are fewer, and the search starts from the best rate at 64k.
BATCH_SIZES["batch-256k"] = dataclasses.replace(
    _by_batch("256k", 0.16, 2**18), text="more-kernel", budget=2, arms=MAIN_BY_BATCH
)
# Rows that are never used go on sinking, so they are also measured after a run ten times as long.
LONG_RUN = {"batch-long": _by_batch("4k, 2,000 steps", 0.056, 4096, steps=2000)}

# What the bound is tried against, in the code setting.
FAILURES = {
    "none": "Nothing",
    "rate-3": "3 × the head's learning rate",
    "rate-10": "10 × the head's learning rate",
    "rate-30": "30 × the head's learning rate",
    "burst": "Four batches of one rare token",
    "switch": "Prose from mid-run",
    "new-tokens": "64 new tokens from mid-run",
    "cold": "No warm-up",
}
STRESSED, STRESS_SEEDS = ("adamw", "paced", "limited"), _THREE
