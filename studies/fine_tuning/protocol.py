"""The settings, arms and seeds."""

from typing import NamedTuple

CONTEXT, SEQUENCES, EVAL_TOKENS = 64, 4, 2**13
TUNING_SEED, REPORT_SEEDS = 0, (11, 12, 13)
PYTHIA, GPT2 = "EleutherAI/pythia-14m", "distilbert/distilgpt2"


def is_tuning(seed: int) -> bool:
    return seed < REPORT_SEEDS[0]


class Setting(NamedTuple):
    """What is fine-tuned, and on what.

    Attributes:
        trained: "head" is an untied head, or an untied copy of a tied one, on cached hidden states.
            "table" is a tied embedding alone. "lora" is the head and adapters. "all" is the
            whole model.
        vocabulary: If not 0, the model is cut to this many tokens, to save time.
        added: The number of tokens that are added before training.
        rounded: Whether the head starts from values that bfloat16 can hold.
    """

    model: str
    trained: str
    steps: int
    text: str = "german"
    vocabulary: int = 0
    added: int = 0
    rounded: bool = False


class Run(NamedTuple):
    """`head` is "line" for `with_paced_head`, "adamw", or "chain" for `paced` with other constants.

    `rate` among the options is the body's peak learning rate, and `factor` multiplies the head's.
    `dtype` is the type in which the head is stored.
    """

    head: str
    options: tuple[tuple[str, float], ...]
    dtype: str = "float32"
    seed: int = TUNING_SEED


def arm(head: str, dtype: str = "float32", **options: float) -> Run:
    return Run(head, tuple(sorted(({"rate": 1e-4, "factor": 1.0} | options).items())), dtype)


LINE, ADAMW = arm("line"), arm("adamw")
_CUT = 8192  # DistilGPT2's body is slow on a CPU, so where it is trained the vocabulary is cut.

# Each setting has the multiples of the body's learning rate that AdamW's head gets, beside 1.
# The constants were chosen on German, so the Chinese setting is a test of that choice.
FINE_TUNING = {
    "pythia-head": (Setting(PYTHIA, "head", 150), ()),
    "pythia-head-chinese": (Setting(PYTHIA, "head", 150, "chinese"), ()),
    "gpt2-head": (Setting(GPT2, "head", 150), ()),
    "pythia-lora": (Setting(PYTHIA, "lora", 100), (0.0,)),
    "gpt2-lora": (Setting(GPT2, "lora", 100, vocabulary=_CUT), (0.3, 3.0)),
    "pythia-all": (Setting(PYTHIA, "all", 100), (0.3, 3.0)),
    "gpt2-all": (Setting(GPT2, "all", 100, vocabulary=_CUT), (0.3, 3.0)),
}
BFLOAT16 = {
    "Pythia-14m, untied": Setting(PYTHIA, "head", 150, vocabulary=_CUT, rounded=True),
    "DistilGPT2, tied": Setting(GPT2, "table", 100, vocabulary=_CUT, rounded=True),
}
SMALL_RATES = 1e-5, 3e-6
LORA_IN_BFLOAT16 = FINE_TUNING["pythia-lora"][0]._replace(rounded=True)

ADDED_TOKENS = Setting(PYTHIA, "head", 150, vocabulary=_CUT, added=256)
REMEDIES = {
    "AdamW": ADAMW,
    "The line": LINE,
    "The line, `clip=4`": arm("line", clip=4.0),
    "A damping of 1": arm("chain", damping=1.0),
    "A damping of 10": arm("chain", damping=10.0),
    "The line at twice the learning rate": arm("line", factor=2.0),
}

# The pretraining study's settings, each with the arm whose learning rate and records of 0.3.0 it
# takes, and the values of `beta` to run beside the default.
PRETRAINING = {
    "code": ("paced", ()),
    **{f"batch-{size}k": ("beta-0.0", (0.0, 0.6)) for size in (1, 4, 16, 64)},
}
