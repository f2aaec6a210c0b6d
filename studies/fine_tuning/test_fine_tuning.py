"""The fine-tuning study's machinery."""

import jax
import numpy as np
import pytest
import reference as ref

from studies.fine_tuning import curves, optimizers, protocol, runs, search, texts

# The second point is beaten by the third, and the last only by a mixture of the third and fourth.
POINTS = np.array([[4.0, 0.1], [3.5, 0.5], [3.2, 0.3], [3.0, 1.1], [3.1, 0.8]])


@pytest.mark.parametrize("on_frontier", [[3.2, 0.3], [3.6, 0.2], [3.0, 5.0], [9.0, 0.1]])
@pytest.mark.parametrize("lead", [-0.05, 0, 0.05])
def test_the_lead_is_the_diagonal_distance_to_the_frontier(on_frontier, lead):
    assert curves.lead(np.array(on_frontier) - lead, POINTS) == pytest.approx(lead, abs=1e-3)


@pytest.mark.parametrize(("loss", "value"), [(-0.5, 0.5), (-2, 3), (-3, 5), (-4, np.nan)])
def test_a_curve_is_read_where_it_first_reaches_a_loss(loss, value):
    found = curves.at_loss(loss, np.array([-1, -3, -1]), np.array([1, 5, 9]))
    assert found == pytest.approx(value, nan_ok=True)


@pytest.mark.parametrize("best_eps", [1e-8, 1e-6, 1e-5, 1e-3, 1e-2, 1e-1])
def test_tuning_matches_the_lines_loss_and_goes_past_the_best_epsilon(best_eps):
    def point(arm):
        options = dict(arm.options) or {"eps": best_eps, "b1": 0.5}
        step = arm.factor / (1 + options["eps"] * 1e4) if arm.options else 1.1
        waste = 1 + abs(np.log10(options["eps"] / best_eps)) + abs(options["b1"] - 0.5)
        return np.array([-np.log1p(step), 0.01 * waste * step])

    best = search.tuned_adamw(point, "adamw")
    assert dict(best.options) == {"eps": best_eps, "b1": 0.5}
    short, reaching = (point(x)[0] for x in best.at(0, 1))
    assert short > point(protocol.LINE)[0] >= reaching
    largest = max(dict(x.options)["eps"] for x in search.adamw_trials(point, "adamw"))
    assert largest == pytest.approx(max(1e-2, 10 * best_eps))


def test_a_rival_that_never_reaches_the_lines_loss_gets_its_best_learning_rate():
    def point(arm):
        return np.array([-1 if arm == protocol.LINE else abs(arm.notch - 6), 0])

    assert search.matched(point, protocol.ADAFACTOR).at(1)[0].notch == 6


def test_the_rounding_rival_keeps_small_updates_on_average():
    params = {"weight": jax.numpy.ones((300, 300), "bfloat16")}
    tx = optimizers._rounding_adamw(lambda _: 1e-4, weight_decay=0)
    update = np.asarray(tx.update(params, tx.init(params), params)[0]["weight"])
    assert set(np.unique(update)) == {0, -(2.0**-8)}
    assert update.mean() == pytest.approx(-1e-4, rel=0.1)


def test_added_tokens_replace_the_commonest_pairs_in_every_stream():
    streams = [np.array([1, 2, 1, 2, 3, 3, 3, 1, 2]), np.array([2, 1, 2, 3, 3])]
    found = texts.with_added_tokens(streams, 2, first=10)
    assert [x.tolist() for x in found] == [[10, 10, 11, 3, 10], [2, 10, 11]]


def test_cutting_the_vocabulary_keeps_each_tokens_row():
    params, tokens = {"embed": {"embedding": ref.gaussian(50, 4)}}, np.array([[49, 3], [20, 3]])
    cut, (renamed,) = runs._with_vocabulary_cut(params, [tokens], 8)
    assert cut["embed"]["embedding"].shape == (8, 4)
    np.testing.assert_array_equal(
        cut["embed"]["embedding"][renamed], params["embed"]["embedding"][tokens]
    )
