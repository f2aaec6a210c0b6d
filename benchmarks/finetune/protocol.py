"""The study's models, texts, head optimizers, grids and seeds."""

import itertools
from typing import NamedTuple

LEARNING_RATE = 1e-4  # The body's peak. The head's is this times a run's `factor`.
OLD_TEXT = "news"
TUNING_SEED, REPORT_SEEDS = 0, (1, 2, 3)
Options = tuple[tuple[str, float], ...]


class Setting(NamedTuple):
    model: str
    text: str
    steps: int
    sequences: int  # In a step.
    context: int
    eval_tokens: int


class Run(NamedTuple):
    head: str
    options: Options
    factor: float
    seed: int


class Arm(NamedTuple):
    """A head optimizer of `heads.py`, and the options that its tuning may choose from."""

    title: str
    head: str
    grid: tuple[Options, ...] = ((),)


def _grid(**values: tuple[float, ...]) -> tuple[Options, ...]:
    return tuple(tuple(zip(values, x, strict=True)) for x in itertools.product(*values.values()))


FACTORS = (1, 3, 10)
_FLOORS = (1.0, 3.0, 10.0)
ARMS = {
    "frozen": Arm("Frozen", "frozen"),
    "adamw": Arm("AdamW, defaults", "adamw"),
    "released": Arm("`paced`, defaults", "paced"),
    "stateless": Arm(
        "`paced(relative_eps, carry=False)`", "stateless", _grid(relative_eps=_FLOORS)
    ),
    "tuned": Arm("AdamW, tuned", "adamw", _grid(b1=(0.3, 0.9), eps=(1e-5, 1e-4, 1e-3))),
    "paced": Arm("`paced(relative_eps)`", "paced", _grid(relative_eps=_FLOORS)),
    "sinkhorn": Arm("`sinkhorn`", "sinkhorn", _grid(threshold=(1e-3, 0.1, 0.9))),
}
# What else was tried, each a change to `paced(relative_eps, carry=False)`.
VARIANTS = {
    "narrow": Arm("`clip=1`", "stateless", _grid(relative_eps=_FLOORS, clip=(1.0,))),
    "hard": Arm("The floor as a maximum", "hard_floor", _grid(relative_eps=_FLOORS)),
    "mean": Arm("The floor from the mean RMS", "mean_floor", _grid(relative_eps=(3.0, 10.0, 30.0))),
    "uncentred": Arm("No centring", "uncentred", _grid(relative_eps=_FLOORS)),
    "unwhitened": Arm("No whitening", "unwhitened", _grid(relative_eps=_FLOORS)),
}

_GPT2 = Setting("distilbert/distilgpt2", "chinese", 100, 4, 64, 2**13)
_PYTHIA = Setting("EleutherAI/pythia-14m", "chinese", 150, 4, 128, 3 * 2**13)
SETTINGS = {
    "gpt2-far": _GPT2,
    "gpt2-near": _GPT2._replace(text="speeches"),
    "pythia-far": _PYTHIA,
    "pythia-near": _PYTHIA._replace(text="speeches"),
    "pythia-long": _PYTHIA._replace(steps=1000),
}
