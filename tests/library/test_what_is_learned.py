"""The guard against spikes and the floor leave the optimum where Adam finds it."""

import jax
import numpy as np
import optax
import pytest
import reference as ref
import toys
from catalogue import make

import hilbert_head as hh

OURS = {
    "lean": hh.lean(3e-3),
    "paced": hh.paced(3e-3),
    "no carry": hh.paced(3e-3, carry=False),
    "rownorm": hh.rownorm(3e-3),
    "sinkhorn": hh.sinkhorn(3e-3),
    "hilbert": hh.hilbert(0.012, max_shift=0),
}
# The period, the usual batch's tokens, the other batch's tokens, and whether the loss is a mean.
SUMMED, MEAN = (20, 32, 2048, False), (20, 2048, 8, True)
EXTREME = [(100, 32, 2048, False), (100, 4, 2048, False), (20, 2048, 1, True)]


@pytest.mark.slow(but="^paced-.(20|100, 32)|^lean-.20, 32|hilbert")
@pytest.mark.parametrize(
    ("name", "batches"),
    [(name, SUMMED) for name in OURS]
    + [(name, x) for name in ("lean", "paced") for x in (MEAN, *EXTREME)],
    ids=str,
)
def test_a_large_gradient_that_recurs_keeps_its_weight(name, batches):
    found, adam = (toys.learned_share(tx, *batches) for tx in (OURS[name], optax.adam(3e-3)))
    assert found == pytest.approx(adam, rel=0.15)


@pytest.mark.slow(but="{}|tokens")
@pytest.mark.parametrize(
    "case",
    [{}, {"temperature": 2}, {"steps": 1000}, {"tokens": 8192}, {"slope": 0.9}, {"slope": 1.1}],
    ids=str,
)
def test_in_distillation_the_tail_learns(case):
    *found, adam = (toys.tail_error(tx(1e-3), **case) for tx in (hh.lean, hh.paced, optax.adam))
    assert max(found) < 1.5 * adam


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1e-3, 1e-2, 1e-1])
def test_under_other_losses_lean_does_about_as_well_as_adam(rate):
    for excess in (toys.with_label_smoothing, toys.with_a_sampled_softmax):
        assert excess(hh.lean(rate)) < 1.2 * excess(optax.adam(rate))
    (found, _), (adam, _) = (toys.by_policy_gradient(x(rate)) for x in (hh.lean, optax.adam))
    assert found > 0.98 * adam


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_under_hard_labels_absent_tokens_are_still_spared(smoothing):
    optimizers = hh.lean, hh.paced, optax.adam
    *found, adam = (toys.fall_of_absent_tokens(x(1e-3), smoothing) for x in optimizers)
    assert all(0 < x < adam / 3 for x in found)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("labels", ["hard", "soft"])
def test_a_sample_of_a_large_vocabulary_tells_hard_labels_from_soft_ones(labels, axis):
    grads = ref.softmax_gradients(2, tokens=9000, width=16)
    grads *= np.sign(ref.gaussian(9000, 1)) if labels == "soft" else 1
    padded = np.pad(grads, ((0, 0), (0, 1000), (0, 0)), constant_values=np.nan)
    tx = hh.scale_by_row_rms(0.999, None, fisher=True, vocab_axis=axis, vocab_size=9000)
    found = np.moveaxis(ref.steps(tx, np.moveaxis(padded, 1, 1 + axis)), 1 + axis, 1)[:, :9000]
    assert ref.error(found, list(ref.row_rms(grads, fisher=True))) < 1e-4
    assert (ref.error(found, list(ref.row_rms(grads))) < 1e-4) == (labels == "soft")


@pytest.mark.slow(but="^paced|1000.0-rows0")
@pytest.mark.parametrize("rows", [[3], [3, 40, 200]])
@pytest.mark.parametrize("size", [1e3, 1e6])
@pytest.mark.parametrize("name", ["lean", "paced", "paced_no_carry", "rownorm"])
def test_rows_that_are_always_large_do_not_slow_the_others(name, size, rows):
    tx = make(name, vocab_axis=0, **{} if name == "lean" else {"center": False})
    grads = ref.softmax_gradients(60)
    loud = grads.copy()
    loud[:, rows] = size * ref.rms(grads) * ref.gaussian(60, len(rows), 32)
    run = jax.jit(lambda x: jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(x[0]), x)[1])
    found, usual = (np.delete(ref.finite(run(x)), rows, axis=1) for x in (loud, grads))
    assert 0.8 < ref.rms(found) / ref.rms(usual) < 1.25
    assert 0.7 < ref.rms(found[:, 256:]) / ref.rms(usual[:, 256:]) < 1.4  # These never occur.
