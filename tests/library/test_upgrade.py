"""Jobs of 0.4.0 resume after each step of the upgrade, in which a stage moves out of `body`."""

import chex
import jax
import numpy as np
import optax
import pytest
import reference as ref
import stages
from flax import serialization

import hilbert_head as hh

STORED = serialization.msgpack_restore((ref.DATA / "stages_inside_0.4.0.msgpack").read_bytes())


def arrays(state):
    """Those that hold something. Injected hyperparameters may come and go."""
    found = jax.tree.leaves_with_path(state)
    return {np.asarray(x).tobytes() for at, x in found if np.any(x) and "hyperp" not in str(at)}


@pytest.mark.parametrize("name", stages.MOVED)
def test_nothing_is_lost_and_the_next_update_is_the_one_that_was_due(name):
    job, tx = STORED[name], stages.MOVED[name][1]()
    state = hh.adapt_state(job["state"], tx.init(job["params"]))
    assert arrays(job["state"]) <= arrays(state)
    found, wanted = stages.step(tx, job["params"], state, stages.STORED_AT)[0], dict(job["next"])
    if name == "schedule-free":  # The head's weights are averaged from now on, from where they are.
        np.testing.assert_array_equal(
            state.z["lm_head"]["kernel"], job["params"]["lm_head"]["kernel"]
        )
        found["lm_head"]["kernel"] /= 0.1 + 0.9 / (stages.STORED_AT + 1)
    chex.assert_trees_all_close(found, wanted, rtol=0, atol=stages.LR * ref.limit(1e-3, 0.02))


def test_a_job_with_no_such_stage_needs_no_conversion():
    job, tx = STORED["nothing"], stages.MOVED["nothing"][1]()
    fresh = tx.init(job["params"])
    restored = serialization.from_state_dict(fresh, job["state"])
    chex.assert_trees_all_equal(restored, hh.adapt_state(job["state"], fresh))
    assert optax.tree.get(restored, "PacedState").count == stages.STORED_AT
