"""The machinery of the runs that confirm the defaults."""

import jax
import numpy as np
import pytest
import reference as ref

import hilbert_head as hh
from studies.fine_tuning import curves, runs

# The second point is beaten by the third, and the last only by a mixture of the third and fourth.
POINTS = np.array([[4.0, 0.1], [3.5, 0.5], [3.2, 0.3], [3.0, 1.1], [3.1, 0.8]])


@pytest.mark.parametrize("on_frontier", [[3.2, 0.3], [3.6, 0.2], [3.0, 5.0], [9.0, 0.1]])
@pytest.mark.parametrize("lead", [-0.05, 0, 0.05])
def test_the_lead_is_the_diagonal_distance_to_the_frontier(on_frontier, lead):
    assert curves.lead(np.array(on_frontier) - lead, POINTS) == pytest.approx(lead, abs=1e-3)


def test_the_chain_whose_constants_are_varied_is_paced():
    grads = [{"weight": x} for x in ref.softmax_gradients(10)]
    found, wanted = (
        ref.steps(x, grads) for x in (runs._like_paced(lambda _: 0.1, 32), hh.paced(0.1))
    )
    assert ref.error(jax.tree.leaves(found), jax.tree.leaves(wanted)) < 1e-4


def test_cutting_the_vocabulary_keeps_each_tokens_row():
    params, tokens = {"embed": {"embedding": ref.gaussian(50, 4)}}, np.array([[49, 3], [20, 3]])
    cut, (renamed,) = runs._with_vocabulary_cut(params, [tokens], 8)
    assert cut["embed"]["embedding"].shape == (8, 4)
    np.testing.assert_array_equal(
        cut["embed"]["embedding"][renamed], params["embed"]["embedding"][tokens]
    )
