"""The fine-tuning study's machinery."""

import json

import chex
import jax
import numpy as np
import optax
import pytest
import reference as ref

from studies.fine_tuning import (
    curves,
    models,
    optimizers,
    protocol,
    runs,
    search,
    study,
    tables,
    texts,
)
from studies.runner import RECORDS

# The second point is beaten by the third, and the last only by a mixture of the third and fourth.
POINTS = np.array([[4.0, 0.1], [3.5, 0.5], [3.2, 0.3], [3.0, 1.1], [3.1, 0.8]])


@pytest.mark.parametrize("on_frontier", [[3.2, 0.3], [3.6, 0.2], [3.0, 5.0], [9.0, 0.1]])
@pytest.mark.parametrize("lead", [-0.05, 0, 0.05])
def test_the_lead_is_the_diagonal_distance_to_the_frontier(on_frontier, lead):
    assert curves.lead(np.array(on_frontier) - lead, POINTS) == pytest.approx(lead, abs=1e-3)


@pytest.mark.parametrize("best_eps", [1e-8, 1e-6, 1e-5, 1e-3, 1e-2, 1e-1])
def test_tuning_matches_leans_loss_and_goes_past_the_best_epsilon(best_eps):
    def point(arm):
        options = dict(arm.options) or {"eps": best_eps, "b1": 0.5}
        step = arm.factor / (1 + options["eps"] * 1e4) if arm.options else 1.1
        waste = 1 + abs(np.log10(options["eps"] / best_eps)) + abs(options["b1"] - 0.5)
        return np.array([-np.log1p(step), 0.01 * waste * step])

    best = search.tuned_adamw(point, "adamw")
    assert dict(best.options) == {"eps": best_eps, "b1": 0.5}
    short, reaching = (point(x)[0] for x in best.at(0, 1))
    assert short > point(protocol.LEAN)[0] >= reaching
    largest = max(dict(x.options)["eps"] for x in search.adamw_trials(point, "adamw"))
    assert largest == pytest.approx(max(1e-2, 10 * best_eps))


def test_a_rival_that_never_reaches_leans_loss_gets_its_best_learning_rate():
    def point(arm):
        return np.array([-1 if arm == protocol.LEAN else abs(arm.notch - 6), 0])

    assert search.matched(point, protocol.ADAFACTOR).at(1)[0].notch == 6


def test_the_rounding_rival_keeps_small_updates_on_average():
    params = {"weight": jax.numpy.ones((300, 300), "bfloat16")}
    tx = optimizers._rounding_adamw(lambda _: 1e-4, weight_decay=0)
    update = np.asarray(tx.update(params, tx.init(params), params)[0]["weight"])
    assert set(np.unique(update)) == {0, -(2.0**-8)}
    assert update.mean() == pytest.approx(-1e-4, rel=0.1)


def test_an_unknown_text_is_refused():
    with pytest.raises(ValueError, match="no text 'Klingon'"):
        texts.load("Klingon", "any-model", 64)


def test_added_tokens_replace_the_commonest_pairs_in_every_stream():
    streams = [np.array([1, 2, 1, 2, 3, 3, 3, 1, 2]), np.array([2, 1, 2, 3, 3])]
    found, pairs = texts.with_added_tokens(streams, 2, first=10)
    assert [x.tolist() for x in found] == [[10, 10, 11, 3, 10], [2, 10, 11]]
    assert pairs == [[1, 2], [3, 3]]


@pytest.mark.parametrize(("start", "rows"), [("mean", [3, 3]), ("subwords", [0.5, 9])])
def test_added_rows_start_at_a_mean_in_both_tables(start, rows):
    table = np.array([[0.0], [1], [2], [9]])
    params = {"embed": {"embedding": table}, "lm_head": {"weight": -table}}
    grown = runs._with_added_rows(params, [[0, 1], [3]], start)
    assert grown["embed"]["embedding"].ravel().tolist() == [0, 1, 2, 9, *rows]
    np.testing.assert_array_equal(grown["lm_head"]["weight"], -grown["embed"]["embedding"])


def test_an_exchange_is_a_turn_and_a_reply_that_ends_a_sentence():
    call = "A.1: One? \nB.2: Two,\nAnd more. \nA.3: Three, \n@B.4: Four! \nB.5: Five."
    assert texts.exchanges(call, "AB") == [("One?", "Two, And more."), ("Three,", "Four!")]
    assert texts.exchanges(call, "BA") == []


def test_only_the_replies_and_their_ends_count_in_a_chat():
    user, assistant, end = 10, 11, 12
    call = [([1], [2]), ([3] * 9, [4]), ([5], [6, 7]), ([8], [9])]
    (chat,) = chats = np.array(texts.as_chats(call, 11, first=user))
    assert chat.tolist() == [user, 1, end, assistant, 2, end, user, 5, end, assistant, 6]
    batch = runs._batch(chats, texts.in_replies(chats, first=user))
    assert batch.targets[batch.counts].tolist() == [2, end, 6]
    assert chat[batch.positions[batch.counts]].tolist() == [assistant, 2, assistant]


@pytest.mark.parametrize("tied", [False, True])
def test_the_written_out_gradient_is_that_of_the_masked_loss(tied):
    rng, shape = np.random.default_rng(0), models.Shape("gpt2", 4, 0)
    tokens, counts = rng.integers(20, size=(4, 17)), rng.random((4, 17)) < 0.6
    frozen = {"layers": [], "norm": {"scale": np.ones(8, "float32")}}
    trained = {"embed": {"embedding": ref.gaussian(20, 8)}}
    trained |= {} if tied else {"lm_head": {"weight": ref.gaussian(20, 8)[::-1]}}

    def losses(trained):
        logits = models.hidden(shape, frozen | trained, tokens[:, :-1]) @ models.head_of(trained).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])[counts[:, 1:]]

    batch = runs._batch(tokens, counts)
    found, _ = runs._gradient(shape, frozen, trained, batch)
    chex.assert_trees_all_close(found, jax.grad(lambda x: losses(x).mean())(trained), atol=1e-5)
    scores = runs._evaluate(shape, frozen | trained, [batch])
    np.testing.assert_allclose(scores.losses, losses(trained), atol=1e-5)


@pytest.mark.parametrize(
    ("excess", "verdict"),
    [([-3, -3.1, -2.9], "met"), ([-1, 1, 0.5], "level"), ([3, 3.1, 2.9], "**missed**")],
)
def test_a_verdict_needs_more_than_the_noise(excess, verdict):
    assert tables.verdict(np.array(excess)) == verdict


def test_the_keys_find_the_stored_runs_and_tell_the_starts_apart():
    lines = (RECORDS / f"{study.FILE}.jsonl").read_text().splitlines()
    mean, subwords = (
        study.key(protocol.SETTINGS[x], protocol.ADAMW, protocol.REPORT_SEEDS[0])
        for x in ("added-tokens", "added-subwords")
    )
    assert mean in [json.loads(x)["run"] for x in lines]
    assert mean != subwords
