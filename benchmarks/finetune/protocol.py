"""The study's models, texts, head optimizers, grids and seeds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.finetune import curves

LEARNING_RATE = 1e-4  # The body's peak. The head's is this times a run's `factor`.
OLD_TEXT = "news"
TUNING_SEED, REPORT_SEEDS = 0, (1, 2, 3)


class Run(NamedTuple):
    """`head` is one of `heads.py`'s optimizers."""

    head: str
    options: tuple[tuple[str, float], ...]
    factor: float
    seed: int = TUNING_SEED


class Arm(NamedTuple):
    """A head optimizer's runs on the tuning seed, and which of them the other seeds repeat.

    They repeat the run at `factor`, and those that `best` picks from the sweep's results.
    """

    title: str
    sweep: tuple[Run, ...]
    factor: float | None = None
    best: Callable[[np.ndarray], list[int]] | None = None


def _sweep(head: str, *factors: float, **options: float) -> tuple[Run, ...]:
    return tuple(Run(head, tuple(options.items()), factor) for factor in factors)


# A larger ε or floor makes most updates smaller, so it is tried with larger learning rates.
_ADAMW = _sweep("adamw", 0.3, 1, 3, 10)
_OTHER_ADAMW = tuple(
    run
    for b1 in (0.3, 0.9)
    for eps, factors in {1e-5: (1, 3), 1e-4: (1, 3), 1e-3: (3, 10)}.items()
    for run in _sweep("adamw", *factors, b1=b1, eps=eps)
)
CANDIDATES = (
    *_sweep("stateless", 1, 3, relative_eps=1.0),
    *_sweep("stateless", 1, 3, 10, relative_eps=3.0),
    *_sweep("stateless", 3, 10, relative_eps=10.0),
    *_sweep("stateless", 10, relative_eps=30.0),
)
# The recipe is one of the candidates. It was fixed before any report seed ran.
_FLOOR, _FACTOR, _FACTORS = 3.0, 3, (1, 3, 10)
ARMS = {
    "frozen": Arm("Frozen", _sweep("frozen", 0), 0),
    # Default AdamW's forgetting is interpolated, which overstates it between distant points. So
    # it repeats every useful learning rate, and not only the corners of one seed's frontier.
    "adamw": Arm("AdamW, defaults", _ADAMW, 1, curves.unbeaten),
    "tuned": Arm("AdamW, tuned", _ADAMW + _OTHER_ADAMW, best=curves.frontier),
    "released": Arm("`paced`, defaults", _sweep("paced", 0.3, 1, 3), 1),
    "recipe": Arm("The recipe", _sweep("stateless", *_FACTORS, relative_eps=_FLOOR), _FACTOR),
    "carry": Arm(
        "The recipe with `carry`", _sweep("paced", *_FACTORS, relative_eps=_FLOOR), _FACTOR
    ),
    "sinkhorn": Arm("`sinkhorn`", _sweep("sinkhorn", 1, 3, 10, threshold=1e-3), 3),
}
# What else was tried, each a change to the recipe.
VARIANTS = {
    "`clip=1`": _sweep("stateless", _FACTOR, relative_eps=_FLOOR, clip=1.0),
    "The floor as a maximum": _sweep("hard_floor", _FACTOR, relative_eps=_FLOOR),
    "The floor from the mean RMS": _sweep("mean_floor", _FACTOR, relative_eps=10 * _FLOOR),
    "No centring": _sweep("uncentred", _FACTOR, relative_eps=_FLOOR),
    "No whitening": _sweep("unwhitened", _FACTOR, 3 * _FACTOR, relative_eps=_FLOOR),
}


class Setting(NamedTuple):
    model: str
    text: str
    steps: int
    sequences: int  # In a step.
    context: int
    eval_tokens: int


_GPT2 = Setting("distilbert/distilgpt2", "chinese", 100, 4, 64, 2**13)
_PYTHIA = Setting("EleutherAI/pythia-14m", "chinese", 150, 4, 128, 3 * 2**13)
SETTINGS = {
    "gpt2-far": _GPT2,
    "gpt2-near": _GPT2._replace(text="speeches"),
    "pythia-far": _PYTHIA,
    "pythia-near": _PYTHIA._replace(text="speeches"),
    "pythia-long": _PYTHIA._replace(steps=750),
}
CHOSEN_ON = ("gpt2-far", "pythia-far", "pythia-near")
# The other two settings test that choice, so nothing is tuned on them. AdamW takes its tuning from
# a setting with the same text, and only the main arms run.
TUNED_ON = {"gpt2-near": "pythia-near", "pythia-long": "pythia-far"}
_MAIN = ("frozen", "adamw", "tuned", "released", "recipe")
# The recipe forgot more than AdamW on gpt2-near. This run was added after that was known, to see
# whether its learning rate is the cause, so it is no part of the summary.
FOLLOW_UPS = {"gpt2-near": _sweep("stateless", 1, relative_eps=_FLOOR)}


def arms_of(name: str) -> tuple[str, ...]:
    return _MAIN if name in TUNED_ON else tuple(ARMS)
