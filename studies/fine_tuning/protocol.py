"""The settings, arms and seeds."""

from typing import NamedTuple

CONTEXT, SEQUENCES, EVAL_TOKENS = 64, 4, 2**13
TUNING_SEED, REPORT_SEEDS = 0, (21, 22, 23)
MODELS = {
    "Pythia-14m": "EleutherAI/pythia-14m",
    "Pythia-31m": "EleutherAI/pythia-31m",
    "Pythia-70m": "EleutherAI/pythia-70m",
    "DistilGPT2": "distilbert/distilgpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M",
}
# These had no part in choosing the constants of `lean` or `paced`.
UNSEEN = {"Pythia-31m", "Chat", "Swedish", "Dutch"}

MARKERS = "<|user|>", "<|assistant|>", "<|end|>"
# A model ends its turns reliably once the end marker is its likeliest token at this share of the
# ends of the assistant's turns, in so many held-out batches. That is checked every few steps.
RELIABLY, CHECKED_BATCHES, CHECK_EVERY = 0.9, 16, 5


def is_tuning(seed: int) -> bool:
    return seed < REPORT_SEEDS[0]


class Setting(NamedTuple):
    """What is fine-tuned, and on what.

    Attributes:
        text: Its name in `texts.py`. With "Chat", only the assistant's turns count in the loss.
        trained: "head" is an untied head, or an untied copy of a tied one, on cached hidden states.
            "lora" is the head and adapters. "all" is the whole model.
        rate: The body's peak learning rate.
        added: The number of tokens that are added before training. The embedding is trained too.
        dtype: The type in which the pretrained weights are stored. Arithmetic is in float32.
        start: An added token's rows start at the "mean" of all rows, or at that of its "subwords".
    """

    model: str
    text: str
    trained: str
    steps: int
    rate: float = 1e-4
    added: int = 0
    dtype: str = "float32"
    start: str = "mean"

    @property
    def is_chat(self) -> bool:
        return self.text == "Chat"


class Arm(NamedTuple):
    """The head's optimizer.

    Attributes:
        head: Its name in `optimizers.py`, and in the records.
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


def adamw(head: str = "adamw", *, eps: float = 1e-8, b1: float = 0.9) -> Arm:
    return Arm(head, (("b1", b1), ("eps", eps)))


LEAN, ADAMW, ADAFACTOR, FROZEN = Arm("lean"), adamw(), Arm("adafactor"), Arm("frozen")
PACED = Arm("paced")
LEAN_IN_HALF = LEAN._replace(length=0.5)
OURS = {LEAN.head, PACED.head}

_CHAT = Setting("Pythia-14m", "Chat", "lora", 100, rate=3e-4, added=len(MARKERS))
_ADDED = Setting("Pythia-14m", "Finnish", "lora", 100, added=256)
SETTINGS = {
    "chat": _CHAT,
    "chat-subwords": _CHAT._replace(start="subwords"),
    "added-tokens": _ADDED,
    "added-subwords": _ADDED._replace(start="subwords"),
    "lora-31m-swedish": Setting("Pythia-31m", "Swedish", "lora", 100),
    "lora-german": Setting("Pythia-14m", "German", "lora", 100),
    "head-chinese": Setting("Pythia-14m", "Chinese", "head", 150),
    "all-finnish": Setting("Pythia-14m", "Finnish", "all", 100),
    "bfloat16": Setting("Pythia-14m", "Finnish", "lora", 100, rate=2e-5, dtype="bfloat16"),
    "lora-gpt2-finnish": Setting("DistilGPT2", "Finnish", "lora", 100),
    "all-gpt2-dutch": Setting("DistilGPT2", "Dutch", "all", 50),
}
# Tuning a rival takes an hour on each of these, so they have only `lean` and default AdamW.
WIDER = (
    Setting("Pythia-70m", "Finnish", "head", 150),
    Setting("DistilGPT2", "German", "head", 150),
    Setting("SmolLM2-135M", "Finnish", "head", 150),
)
