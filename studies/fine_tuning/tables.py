"""The tables of docs/defaults.md. Each asks for its runs, so printing it also trains them."""

import functools

import numpy as np

from studies.fine_tuning import curves, protocol
from studies.fine_tuning.protocol import ADAMW, LINE, arm
from studies.fine_tuning.study import results
from studies.pretraining.study import Study
from studies.report import interval, paired, print_rows, signed, with_interval
from studies.runner import Runner


def _means(points: np.ndarray) -> str:
    return signed(", ".join(f"{x:+.3f}" for x in points.mean(axis=0)))


def _percent(shares: np.ndarray) -> str:
    return signed("{:.0%} ± {:.0%}".format(*interval(shares)))


def fine_tuning(runner: Runner, names: list[str]) -> None:
    def row(name: str) -> list[object]:
        setting, factors = protocol.FINE_TUNING[name]
        runs = [LINE, ADAMW, *(arm("adamw", factor=x) for x in factors)]
        points = results(runner, setting, runs, "loss", "forgetting")
        ours, adamw = points[:, 0], points[:, 1]
        others = [f"× {x:g}: {_means(points[:, i])}" for i, x in enumerate(factors, 2)]
        leads = np.array([curves.lead(seed[0], seed[1:]) for seed in points])
        return [
            *(_means(adamw), _means(ours), with_interval(ours[:, 0] - adamw[:, 0])),
            _percent(ours[:, 1] / adamw[:, 1]),
            with_interval(leads) if len(factors) > 1 else "",
            "; ".join(others),
        ]

    columns = ["AdamW", "The line", "Loss, less AdamW's", "Forgetting, of AdamW's"]
    columns += ["Lead over AdamW's curve", "AdamW at other learning rates"]
    print_rows(["Setting", *columns], ((name, functools.partial(row, name)) for name in names))


def bfloat16(runner: Runner) -> None:
    def row(setting: protocol.Setting, rate: float, head: str) -> list[object]:
        runs = [arm(head, dtype, rate=rate) for dtype in ("float32", "bfloat16")]
        losses = results(runner, setting, runs, "loss")[..., 0]
        return [_means(losses), _percent(losses[:, 1] / losses[:, 0])]

    print_rows(
        ["Head", "Change of the loss in float32, and in bfloat16", "Kept"],
        (
            (f"{title}, {rate:g}, {head}", functools.partial(row, setting, rate, head))
            for title, setting in protocol.BFLOAT16.items()
            for rate in protocol.SMALL_RATES
            for head in ("line", "adamw")[: 1 + (setting.trained == "head")]
        ),
    )


def lora(runner: Runner) -> None:
    def row(head: str, dtype: str) -> list[object]:
        keys = "loss", "forgetting", "state"
        found = results(runner, protocol.LORA_IN_BFLOAT16, [arm(head, dtype)], *keys)[:, 0]
        return [with_interval(found[:, 0]), with_interval(found[:, 1]), f"{found[0, 2] / 1e6:.1f}"]

    print_rows(
        ["Pythia-14m, LoRA and the head", "Change of the loss", "Forgetting", "State, MB"],
        (
            (f"{head}, {dtype}", functools.partial(row, head, dtype))
            for dtype in ("float32", "bfloat16")
            for head in ("adamw", "line")
        ),
    )


def added_tokens(runner: Runner) -> None:
    def row(run: protocol.Run) -> list[object]:
        keys = "added_before", "added", "loss", "forgetting"
        found = results(runner, protocol.ADDED_TOKENS, [run, ADAMW], *keys)
        before, after = found[:, 0, :2].mean(axis=0)
        gaps = found[:, 0, 1] - found[:, 1, 1]
        return [f"{before:.2f} to {after:.2f}", with_interval(gaps), _means(found[:, 0, 2:])]

    print_rows(
        ["Head", "Loss on added tokens", "Less AdamW's", "Change of the loss, and forgetting"],
        ((title, functools.partial(row, run)) for title, run in protocol.REMEDIES.items()),
    )


def pretraining(runner: Runner) -> None:
    """Today's `paced` at the learning rates that were tuned for 0.3.0's, against its records."""
    released, today = Study(Runner(stored=True)), Study(runner, "defaults")

    def row(name: str) -> list[object]:
        source, betas = protocol.PRETRAINING[name]
        rate, old = released.options(name, source)["rate"], released.report(name, source)
        default, *others = (
            [today.run(name, "paced", {"rate": rate} | x, s) for s in today.settings[name].seeds]
            for x in ({}, *({"beta": beta} for beta in betas))
        )
        return [paired(default, old), *([paired(default, x) for x in others] or ["", ""])]

    print_rows(
        ["The default's loss, less that of", "0.3.0", "`beta=0`", "`beta=0.6`"],
        ((name, functools.partial(row, name)) for name in protocol.PRETRAINING),
    )


PARTS = {
    "fine-tuning": functools.partial(fine_tuning, names=list(protocol.FINE_TUNING)),
    "lora": lora,
    "bfloat16": bfloat16,
    "added-tokens": added_tokens,
    "defaults": pretraining,
}
