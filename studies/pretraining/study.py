"""Asks for the protocol's runs, and trains those that have no record."""

import dataclasses
import functools

from msgspec.structs import replace

from hilbert_head.cli.train.config import Config
from studies.pretraining import heads, protocol, refit, runs, search, texts
from studies.pretraining.protocol import Options
from studies.runner import RULES, Record, Runner, short_hash

_ARMS = protocol.ARMS | protocol.ABLATIONS | protocol.EMULATED | protocol.BY_BATCH


@dataclasses.dataclass
class Study:
    runner: Runner
    name: str = "pretraining"  # Of its file of records.
    settings: dict[str, protocol.Setting] = dataclasses.field(
        default_factory=lambda: protocol.SETTINGS | protocol.BATCH_SIZES | protocol.LONG_RUN
    )

    def run(
        self,
        name: str,
        head: str,
        options: Options,
        seed: int,
        failure: str = "none",
        *,
        refitted: bool = False,
    ) -> Record:
        setting, phase = (
            self.settings[name],
            "tune" if seed < protocol.FIRST_REPORT_SEED else "report",
        )
        if failure.startswith("rate-"):
            options = options | {"rate": options["rate"] * int(failure.removeprefix("rate-"))}
        if "limit" in options:
            unit = 2 * setting.config["model.width"] ** 0.5 * setting.rate
            options = options | {"limit": options["limit"] * unit}
        changes = {"warmup": 0} if failure == "cold" else {}
        asked = {"setting": name, "head": head, "options": options, "seed": seed}
        asked |= {"failure": failure} | changes | ({"refit": True} if refitted else {})
        asked["size"] = short_hash([setting.text, setting.config, setting.eval_tokens])

        @functools.cache
        def inputs() -> tuple[Config, texts.Text, texts.Feed]:
            config = setting.build(**changes)
            text = texts.load(setting.text, config.vocab_size, config.context, self.runner.shards)
            seeded = replace(config, seed=seed)
            return config, text, texts.Feed(text, seeded, phase, failure, setting.eval_tokens)

        def source() -> Record:
            return {"tokens": inputs()[2].digest} | ({} if head in heads.RIVALS else RULES)

        def make() -> Record:
            (config, text, feed), saved = inputs(), self.runner.work / short_hash([asked, source()])
            trainer = runs.trainer(config, head)
            params, largest = trainer.train(
                feed, options, watch=phase == "report", saved=saved, deadline=self.runner.deadline
            )
            found = trainer.evaluate(params, feed) | largest
            if refitted:
                tuning = text.held_out("tune", len(feed.held_out))
                found |= refit.best_head(trainer.program, params, feed, tuning)
            saved.unlink(missing_ok=True)
            return found

        return self.runner.get(self.name, asked, source, make)

    def options(self, name: str, arm_name: str) -> Options:
        setting, arm = self.settings[name], _ARMS[arm_name]
        if arm.source:
            found = self.options(name, arm.source)
            same_head = _ARMS[arm.source].head == arm.head
            return (found if same_head else {"rate": found["rate"]}) | dict(arm.fixed)

        def loss(trial: Options) -> float:
            return self.run(name, arm.head, trial | dict(arm.fixed), protocol.TUNING_SEED)["loss"]

        first = float(f"{setting.rate * arm.factor:.3g}")
        return search.tune(loss, first, arm.axes, arm.budgets * setting.budget) | dict(arm.fixed)

    def report(self, name: str, arm: str) -> list[Record]:
        options = self.options(name, arm)
        return [self.run(name, _ARMS[arm].head, options, s) for s in self.settings[name].seeds]

    def at_rate(self, name: str, arm_name: str, factor: float) -> Record:
        """A tuning run at `factor` times AdamW's tuned rate, with the other options untuned."""
        arm, rate = _ARMS[arm_name], factor * self.options(name, "adamw")["rate"]
        options = search.untuned(float(f"{rate:.3g}"), arm.axes) | dict(arm.fixed)
        return self.run(name, arm.head, options, protocol.TUNING_SEED)

    def stressed(self, arm: str, failure: str) -> list[Record]:
        head, options = _ARMS[arm].head, self.options("code", arm)
        seeds = protocol.STRESS_SEEDS
        return [self.run("code", head, options, s, failure) for s in seeds]

    def prolonged(self, arm: str) -> list[Record]:
        """The large-batch test's long run, with the options that were tuned on the short one."""
        options, seeds = self.options("batch-4k", arm), self.settings["batch-long"].seeds
        return [self.run("batch-long", _ARMS[arm].head, options, s) for s in seeds]

    def repeated(self, name: str, arm: str) -> tuple[Record, Record]:
        """A rival's first report run as it is recorded, and as it came out a second time."""
        run = name, _ARMS[arm].head, self.options(name, arm), self.settings[name].seeds[0]
        return self.run(*run), dataclasses.replace(self, name="repeated").run(*run)

    def refitted(self, arm: str) -> Record:
        seed = self.settings["code"].seeds[0]
        return self.run("code", _ARMS[arm].head, self.options("code", arm), seed, refitted=True)
