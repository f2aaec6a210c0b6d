"""The settings, arms and seeds."""

from typing import NamedTuple

CONTEXT, SEQUENCES, EVAL_TOKENS = 64, 4, 2**13
TUNING_SEED, REPORT_SEEDS = 0, (21, 22, 23)
MODELS = {
    "Pythia-14m": "EleutherAI/pythia-14m",
    "Pythia-70m": "EleutherAI/pythia-70m",
    "DistilGPT2": "distilbert/distilgpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M",
}
# The constants of `paced` were chosen on these, and on nothing else in this study.
SEEN = {"Pythia-14m", "DistilGPT2", "German"}


def is_tuning(seed: int) -> bool:
    return seed < REPORT_SEEDS[0]


class Setting(NamedTuple):
    """What is fine-tuned, and on what.

    Attributes:
        trained: "head" is an untied head, or an untied copy of a tied one, on cached hidden states.
            "lora" is the head and adapters. "all" is the whole model.
        rate: The body's peak learning rate.
        vocabulary: If not 0, the model is cut to this many tokens, to save time.
        added: The number of tokens that are added before training. The embedding is trained too.
        dtype: The type in which the pretrained weights are stored. Arithmetic is in float32.
    """

    model: str
    text: str
    trained: str
    steps: int
    rate: float = 1e-4
    vocabulary: int = 0
    added: int = 0
    dtype: str = "float32"


class Arm(NamedTuple):
    """The head's optimizer.

    Attributes:
        head: Its name in `optimizers.py`.
        notch: The head has 2^(notch / 2) times the body's learning rate.
        length: The share of the setting's steps that the run and its schedule have.
    """

    head: str
    options: tuple[tuple[str, float], ...] = ()
    notch: int = 0
    length: float = 1.0

    @property
    def factor(self) -> float:
        return 2 ** (self.notch / 2)

    def at(self, *notches: int) -> list["Arm"]:
        return [self._replace(notch=self.notch + x) for x in notches]


OURS = {"line", "no-carry", "unwhitened", "lean"}
LEAN = Arm("lean")
LINE, NO_CARRY, ADAFACTOR, FROZEN = map(Arm, ("line", "no-carry", "adafactor", "frozen"))


def adamw(head: str = "adamw", *, eps: float = 1e-8, b1: float = 0.9) -> Arm:
    return Arm(head, (("b1", b1), ("eps", eps)))


ADAMW = adamw()
LINES = LINE.at(0, 3, 6)
SHORTER = [LINE._replace(length=x) for x in (0.25, 0.5)]
# Without whitening, or the row RMS, which a very high floor removes, or the clip. Each has the
# notch at which its search starts. They are tried on Pythia-14m.
OTHER_FORMS = {
    "No whitening": Arm("unwhitened", (("width", 128.0),), -1),
    "`relative_eps=3`": Arm("line", (("relative_eps", 3.0),), 1),
    "`relative_eps=30`": Arm("line", (("relative_eps", 30.0),), 3),
    "`clip=30`": Arm("line", (("clip", 30.0),)),
    "`relative_eps=30, clip=30`": Arm("line", (("clip", 30.0), ("relative_eps", 30.0)), 3),
}
FORMS_TRIED_ON = "head-chinese", "lora-german", "added-tokens"
CUT_TRIED_ON = (
    "head-chinese", "lora-german", "head-70m-finnish", "head-gpt2-german", "head-smol-finnish"
)  # fmt: skip

CUT = 8192  # With every token, the head takes most of a run's time.
SETTINGS = {
    "head-german": Setting("Pythia-14m", "German", "head", 600, vocabulary=CUT),
    "head-chinese": Setting("Pythia-14m", "Chinese", "head", 150),
    "head-speeches": Setting("Pythia-14m", "Speeches", "head", 150, vocabulary=CUT),
    "head-70m-finnish": Setting("Pythia-70m", "Finnish", "head", 150, vocabulary=CUT),
    "head-gpt2-german": Setting("DistilGPT2", "German", "head", 150, vocabulary=CUT),
    "head-smol-finnish": Setting("SmolLM2-135M", "Finnish", "head", 150, vocabulary=CUT),
    "lora-german": Setting("Pythia-14m", "German", "lora", 100),
    "lora-speeches": Setting("Pythia-14m", "Speeches", "lora", 100, vocabulary=CUT),
    "lora-gpt2-finnish": Setting("DistilGPT2", "Finnish", "lora", 100, vocabulary=CUT),
    "all-finnish": Setting("Pythia-14m", "Finnish", "all", 100),
    "all-speeches": Setting("Pythia-14m", "Speeches", "all", 100, vocabulary=CUT),
    "added-tokens": Setting("Pythia-14m", "Finnish", "lora", 100, added=256),
    "bfloat16": Setting("Pythia-14m", "Finnish", "lora", 100, rate=2e-5, dtype="bfloat16"),
}
