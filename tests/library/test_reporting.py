"""What a user is told: the log line, `monitor=True`, and the bound in nats."""

import logging

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import hilbert_head as hh

ROWS = jnp.asarray(ref.small())
TIED = {"embed": {"embedding": ROWS}}
UNTIED = TIED | {"lm_head": {"kernel": ROWS.T}}


@pytest.mark.parametrize(
    ("params", "learning_rate", "options", "facts", "bound"),
    [
        (UNTIED, 0.01, {}, "axis 1, untied, centred", "8 × the learning rate = 0.08."),
        (
            TIED,
            0.01,
            {"carry": False},
            "axis 0, tied, not centred",
            "64 × the learning rate = 0.64.",
        ),
        (UNTIED, lambda _: 0.01, {"clip": 2}, "axis 1, untied", "16 × the learning rate."),
    ],
)
def test_the_choice_is_logged_once(params, learning_rate, options, facts, bound, caplog):
    tx = hh.with_paced_head(optax.sgd(1), learning_rate, weight_decay=0, **options)
    with caplog.at_level(logging.INFO, "hilbert_head"):
        jax.eval_shape(tx.init, params)
        tx.update(params, tx.init(params))
    (record,) = (x for x in caplog.records if x.name == "hilbert_head")
    path = "embed/embedding" if params is TIED else "lm_head/kernel"
    assert record.levelname == "INFO"
    assert path in record.message and facts in record.message and record.message.endswith(bound)


def monitored(grads, **options):
    """Each update's diameter, and the bound that the monitor gave for it."""
    tx = hh.paced(0.01, monitor=True, vocab_axis=0, **options)
    state, update = tx.init(grads[0]), jax.jit(tx.update)
    for grad in grads:
        step, state = update(grad, state, ref.wide_weights(grad))
        yield ref.diameter(step), float(hh.read_geometry(state)["diameter_bound"])


@pytest.mark.slow(but="gpt2")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("options", [{}, {"carry": False, "relative_eps": 3.0, "clip": 50.0}])
def test_the_monitor_is_close_above_the_diameter(real, options, dtype):
    guarantee = 2 * options.get("clip", 1) * real.shape[1] ** 0.5 * 0.01
    grads = [jnp.asarray(x, dtype) for x in ref.bursts(real[:1024], 4)]
    for diameter, bound in monitored(grads, **options):
        assert diameter <= bound <= min(1.5 * diameter, guarantee * (1 + 1e-6))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_monitor_is_never_below_the_diameter(dtype):
    tx = hh.paced(0.01, monitor=True, vocab_axis=0, carry=False)
    update = jax.jit(lambda grad: tx.update(grad, tx.init(grad), ref.wide_weights(grad)))

    @given(
        arrays(np.float32, (5, 3), elements=st.floats(-1e3, 1e3, width=32, allow_subnormal=False))
    )
    def holds(grad):
        step, state = update(jnp.asarray(grad, dtype))
        assert ref.diameter(step) <= state.diameter_bound

    holds()


@pytest.mark.parametrize("decay", [0, 30])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_monitor_counts_decay_and_rounding(dtype, decay):
    tx = hh.paced(2e-5, weight_decay=decay, monitor=True, vocab_axis=0, vocab_size=1000)
    head = jnp.asarray(0.1 * ref.gaussian(1024, 128), dtype).at[1000:].set(1e4)
    update, state = jax.jit(tx.update)((1e3 * ref.gpt2()).astype(dtype), tx.init(head), head)
    change = ref.wide(optax.apply_updates(head, update)) - ref.wide(head)
    made = ref.diameter(update[:1000]), ref.diameter(change[:1000])
    assert max(made) <= hh.read_geometry(state)["diameter_bound"] < 2 * min(made)


def test_the_monitor_changes_no_update_and_is_read_through_the_one_line():
    plain, watched = (
        hh.with_paced_head(optax.sgd(1), 0.01, weight_decay=0, monitor=x) for x in (False, True)
    )
    state = watched.init(UNTIED)
    assert np.isnan(hh.read_geometry(state)["diameter_bound"])
    update, state = watched.update(UNTIED, state)
    chex.assert_trees_all_equal(update, plain.update(UNTIED, plain.init(UNTIED))[0])
    seen = hh.read_geometry(state)
    assert seen["count"] == 1
    assert ref.diameter(update["lm_head"]["kernel"].T) <= seen["diameter_bound"] <= 0.08 + 1e-8


@pytest.mark.parametrize("layer", [nn.RMSNorm(), nn.LayerNorm()], ids=["rms", "layer"])
def test_the_hidden_norm_bound_holds_and_is_nearly_reached(layer):
    inputs = np.concatenate([ref.gpt2() * 1e6, 100 * np.eye(128, dtype=np.float32)])
    params = {"scale": 3 * ref.gaussian(128)}
    params |= {"bias": 0.1 * ref.gaussian(128, seed=1)} if type(layer) is nn.LayerNorm else {}
    largest = ref.lengths(layer.apply({"params": params}, inputs)).max()
    assert largest <= jax.jit(hh.hidden_norm_bound)(*params.values()) < 1.03 * largest


def test_the_hidden_norm_bound_of_bfloat16_gains_is_not_rounded():
    bound = hh.hidden_norm_bound(jnp.full(768, 1.5, "bfloat16"), jnp.full(768, 3, "bfloat16"))
    assert bound == pytest.approx(4.5 * 768**0.5, rel=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.ones((2, 8))], r"\(2, 8\)"),
        ([np.ones(8), np.ones(4)], r"\(8,\) and \(4,\)"),
        ([np.zeros(8)], r"pass 1 \+ scale"),
    ],
)
def test_a_wrong_gain_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        hh.hidden_norm_bound(*arguments)
