"""State is a stored format."""

import pickle

import chex
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
import reference as ref
from flax import serialization

import hilbert_head as hh

GRAD = {"lm_head": {"kernel": jnp.asarray(ref.small(40, 8).T)}, "bias": jnp.ones(3)}
STATEFUL = {
    "hilbert": hh.hilbert(0.1, max_shift=0),
    "hilbert_bfloat16": hh.hilbert(0.1, max_shift=0, mu_dtype="bfloat16"),
    "rownorm": hh.rownorm(0.1),
    "pieces": optax.chain(hh.scale_by_row_rms(), hh.separate_rows(0), hh.monitor_geometry(2)),
}


def partition(head):
    return optax.partition({"head": head, "body": optax.adam(0.1)}, hh.head_labels)


def after_two_steps(tx):
    state = tx.init(GRAD)
    for grad in (jax.tree.map(jnp.flip, GRAD), jax.tree.map(jnp.square, GRAD)):
        state = tx.update(grad, state, GRAD)[1]
    return state


OTHERS = {
    "separating": hh.hilbert(0.1),
    "lean": hh.lean(0.1),
    "lean_monitored": hh.lean(0.1, monitor=True),
    "paced": hh.paced(0.1),
    "paced_no_carry": hh.paced(0.1, carry=False),
    "paced_pieces": optax.chain(hh.scale_by_running_gram(), hh.limit_diameter(1e-3)),
}


@pytest.mark.slow(but="lean|paced|rownorm|^hilbert$")
@pytest.mark.parametrize("name", STATEFUL | OTHERS)
def test_round_trips_continue_bit_for_bit(name, tmp_path):
    tx = partition((STATEFUL | OTHERS)[name])
    state = after_two_steps(tx)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "state", tx.init(GRAD))
    by_flax = serialization.from_bytes(tx.init(GRAD), serialization.to_bytes(state))
    for restored in (by_orbax, by_flax):
        chex.assert_trees_all_equal(tx.update(GRAD, restored), tx.update(GRAD, state))


@pytest.mark.parametrize("name", STATEFUL)
def test_format_1_still_loads(name):
    stored = serialization.msgpack_restore((ref.DATA / "state_v1.msgpack").read_bytes())[name]
    tx = partition(STATEFUL[name])
    state = serialization.from_state_dict(tx.init(GRAD), stored["state"])
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(GRAD))
    found = tx.update(GRAD, state)[0]["lm_head"]["kernel"]
    ref.assert_goes_on(found.T, stored["next"].T)


@pytest.mark.parametrize("optimizer", [hh.lean, hh.paced])
def test_a_job_resumes_bit_for_bit_anywhere_between_refreshes(optimizer):
    tx = optimizer(0.1, vocab_axis=0)
    grads = [jnp.roll(ref.small(40, 8), step, axis=step % 2) for step in range(34)]
    unbroken, state = ref.steps(tx, grads), tx.init(grads[0])
    for grad, wanted in zip(grads, unbroken, strict=True):
        fresh = optimizer(0.1, vocab_axis=0)
        state = serialization.from_bytes(fresh.init(grad), serialization.to_bytes(state))
        step, state = jax.jit(tx.update)(grad, state)
        chex.assert_trees_all_equal(step, wanted)


def test_state_with_and_without_debt_do_not_mix():
    x, (a, b) = jnp.ones((6, 4)), (hh.paced(0.1, carry=c, vocab_axis=0) for c in (True, False))
    for tx, other in ((a, b), (b, a)):
        with pytest.raises(ValueError, match="debt"):
            tx.update(x, other.init(x))


def test_foreign_state_is_refused():
    x = jnp.ones((6, 6))
    tx = hh.hilbert(0.1, vocab_axis=0)
    own = tx.init(x)
    for state in (
        optax.adamw(0.1).init(x),
        hh.rownorm(0.1, vocab_axis=0).init(x),
        hh.hilbert(0.1, vocab_axis=1).init(x),
        tx.init(jnp.ones((7, 6))),
        own._replace(momentum=None),
        own._replace(row_rms=(None,)),
        own._replace(count=None),
    ):
        with pytest.raises(ValueError, match="another optimizer, vocab_axis or model"):
            tx.update(x, state)


@pytest.mark.parametrize("name", ["hilbert", "rownorm", "paced", "lean"])
def test_an_adamw_checkpoint_cannot_slip_in_through_orbax(name, tmp_path):
    tx = partition((STATEFUL | OTHERS)[name])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", after_two_steps(partition(optax.adamw(0.1))))
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match=r"another optimizer|do not match"):
            tx.update(GRAD, checkpointer.restore(tmp_path / "state", tx.init(GRAD)))


def lean_job():
    """A job between two of its later refreshes, in both orientations."""
    tx = hh.lean_adamw(0.1, monitor=True, head=["a/kernel", "b/weight"])
    grads = [
        {"a": {"kernel": x.T}, "b": {"weight": x[::2]}} for x in ref.softmax_gradients(72, 64, 8)
    ]
    return tx, grads[:40], grads[40:]


def test_a_stored_lean_state_opens_and_gives_the_same_updates():
    stored = pickle.loads((ref.DATA / "lean_state.pickle").read_bytes())
    (tx, _, grads), state = lean_job(), stored["state"]
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(grads[0]))
    # A pickle and a Keras file go by the order of the fields, and a checkpoint by their names.
    assert hh.LeanState._fields == stored["fields"]
    for grad in grads:
        update, state = jax.jit(tx.update)(grad, state, grad)
    assert max(jax.tree.leaves(jax.tree.map(ref.error, update, stored["last update"]))) < 1e-4
