"""The study's machinery, with the accelerator's setting at a tiny size."""

import dataclasses
import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest
import reference as ref

from studies import __main__ as command
from studies.pretraining import heads, protocol, search, soap, texts
from studies.pretraining.study import Study
from studies.runner import RULES, Runner

SMALL = {"vocab_size": 128, "steps": 4, "batch_size": 8, "context": 8, "dtype": "float32"}
SMALL |= {"model.layers": 1, "model.width": 16, "model.head_width": 8}


@pytest.fixture
def shards(tmp_path, monkeypatch):
    large = protocol.SETTINGS["large"]
    tiny = {"config": large.config | SMALL, "budget": 1, "seeds": (11, 12), "eval_tokens": 64}
    tiny = dataclasses.replace(large, arms=("adamw", "paced"), **tiny)
    monkeypatch.setitem(protocol.SETTINGS, "large", tiny)
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b"):
        np.save(name, np.random.default_rng(ord(name)).zipf(1.3, 9000) % 128)
    return str(tmp_path / "a.npy"), str(tmp_path / "b.npy")


@pytest.mark.slow
def test_pieces_give_the_whole_runs_results(shards, capsys):
    flags = ["large", "--data", shards[0], "--work", "work", "--records"]
    assert command.main([*flags, "whole"]) == 0
    printed, pieces = capsys.readouterr().out, 1
    while command.main([*flags, "pieces", "--minutes", "0"]) == 75:
        pieces += 1
    assert pieces > 5 * SMALL["steps"]
    assert (
        Path("pieces/pretraining.jsonl").read_text() == Path("whole/pretraining.jsonl").read_text()
    )
    assert not list(Path("work").iterdir())
    capsys.readouterr()
    assert command.main([*flags, "pieces", "--stored"]) == 0
    assert capsys.readouterr().out == printed
    last = json.loads(Path("whole/pretraining.jsonl").read_text().splitlines()[-1])
    assert 0.7 < last["diameter"] / (2 * 16**0.5 * last["run"]["options"]["rate"]) <= 1


def test_a_record_is_remade_when_our_rules_or_its_text_changes(shards, monkeypatch):
    def count(data):
        Study(Runner(Path(), work=Path("work"), shards=(data,))).run(
            "large", "paced", {"rate": 0.01}, 0
        )
        return len(Path("pretraining.jsonl").read_text().splitlines())

    assert [count(shards[0]), count(shards[0]), count(shards[1])] == [1, 1, 2]
    monkeypatch.setitem(RULES, "rules", "later")
    assert count(shards[0]) == 3


@pytest.mark.parametrize("arm", [name for name, arm in protocol.ARMS.items() if not arm.source])
@pytest.mark.parametrize("budget", [7, 10])
def test_every_arm_gets_the_same_budget_and_tries_every_option(arm, budget):
    tried, axes = [], protocol.ARMS[arm].axes

    def loss(options):
        tried.append(options)
        return abs(math.log(options["rate"] / 0.02))

    assert search.tune(loss, 0.01, axes, budget)["rate"] == 0.02
    assert len(tried) == budget
    assert all(len({options[axis.name] for options in tried}) > 1 for axis in axes)


@pytest.mark.parametrize("arm", ["adamw", "paced-tuned"])
def test_the_table_of_rates_reads_the_searches_own_runs(arm, monkeypatch):
    searched = []

    def run(self, name, head, options, seed):
        searched.append({"head": head, "options": options})
        return searched[-1] | {"loss": abs(math.log(options["rate"] / 0.028))}

    monkeypatch.setattr(Study, "run", run)
    study = Study(Runner(stored=True))
    study.options("code", arm)
    by_the_search = list(searched)
    for factor in (0.5, 1, 2):
        found = study.at_rate("code", arm, factor)
        assert found["options"]["rate"] == factor * 0.028
        assert {key: found[key] for key in ("head", "options")} in by_the_search


@pytest.mark.parametrize("arm", ["as_on_gpu", "as_on_tpu"])
def test_an_emulated_arm_is_traced_once_and_rounds_only_its_own_products(arm):
    grad, traces = {"lm_head": {"kernel": ref.momentum().T}}, []

    def steps(head):
        tx = heads._HEADS[head](lambda _: 0.01, False)

        @jax.jit
        def step(grad):
            traces.append(head)
            return tx.update(grad, tx.init(grad), grad)[0]["lm_head"]["kernel"]

        return [step(grad) for _ in range(3)][-1]

    before, rounded, after = map(steps, ["paced", arm, "paced"])
    assert traces == ["paced", arm, "paced"]
    np.testing.assert_array_equal(before, after)
    assert 1e-4 < ref.error(rounded, np.asarray(before, "float64")) < 0.05


def test_soap_is_adam_in_the_eigenbasis():
    grads = [ref.momentum()[i::3].T[:, :1365].astype("float64") for i in range(3)]
    basis = np.linalg.eigh(grads[0] @ grads[0].T)[1]
    first = sum(0.5 ** (3 - i) * g for i, g in enumerate(grads)) / (1 - 0.5**3)
    second = sum(0.1 * 0.9 ** (2 - i) * (basis.T @ g) ** 2 for i, g in enumerate(grads))
    wanted = basis @ (basis.T @ first / np.sqrt(second / (1 - 0.9**3)))
    tx = soap.scale_by_soap(0.5, 0.9, 0.0, tied=False)
    state = tx.init(grads[0].astype("float32"))
    for grad in grads:
        step, state = jax.jit(tx.update)(grad.astype("float32"), state)
    assert ref.error(step, wanted) < 0.02


def test_an_unknown_text_is_refused():
    with pytest.raises(ValueError, match="no text 'poems'"):
        texts.load("poems", 128, 8)
