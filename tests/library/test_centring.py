"""An update is centred only where the loss ignores its mean row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hilbert_head as hh

V, D = 288, 32
GRADS = ref.softmax_gradients(3, V, D)
INPUTS, TARGETS = np.random.default_rng(0).zipf(1.3, (2, 256)) % V
each_optimizer = pytest.mark.parametrize("optimizer", [hh.paced, hh.hilbert, hh.rownorm])


def is_centred(update):
    return np.abs(ref.finite(update).mean(axis=0)).max() < 1e-4 * ref.rms(ref.wide(update))


def loss(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, TARGETS).mean()


@each_optimizer
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_whole_untied_head_is_centred(optimizer, dtype):
    hidden = jnp.asarray(ref.gaussian(256, D) + 1, dtype)
    grad = jax.grad(lambda x: loss(hidden @ x.astype(dtype).T))(0.1 * ref.gaussian(V, D))
    assert is_centred(ref.once(optimizer(0.1, vocab_axis=0), grad))


@each_optimizer
def test_center_overrides_the_gradient(optimizer):
    assert not is_centred(ref.once(optimizer(0.1, center=False, vocab_axis=0), GRADS[0]))
    assert is_centred(ref.once(optimizer(0.1, center=True, vocab_axis=0), np.abs(GRADS[0])))


@each_optimizer
def test_a_tied_embedding_is_not_centred_whatever_its_name_or_route(optimizer):
    grad = jax.grad(lambda x: loss(jax.nn.standardize(x[INPUTS]) @ x.T))(0.1 * ref.gaussian(V, D))
    labels = functools.partial(hh.head_labels, head="embed/embedding")
    routed = optax.partition({"head": optimizer(0.1), "body": optax.sgd(0.1)}, labels)
    assert not is_centred(ref.once(routed, {"embed": {"embedding": grad}})["embed"]["embedding"])
    assert not is_centred(ref.once(optimizer(0.1, vocab_axis=0), grad))


@each_optimizer
def test_a_part_of_a_softmax_can_move_its_mean(optimizer):
    part = GRADS[0][5:]
    assert ref.once(optimizer(0.1, vocab_axis=0), part).mean(axis=0) @ part.sum(axis=0) != 0
    assert not is_centred(ref.once(optimizer(0.1, vocab_axis=0), part))


@pytest.mark.parametrize("optimizer", [hh.paced, hh.hilbert, hh.rownorm, hh.sinkhorn])
@pytest.mark.parametrize("masked", [slice(16, None), slice(-1, None)], ids=["most", "a rare one"])
def test_masked_rows_do_not_move(optimizer, masked):
    grads = GRADS.copy()
    grads[:, masked] = 0
    found = np.array(ref.steps(optimizer(0.1, vocab_axis=0), grads))
    assert not found[:, masked].any()
    assert found[:, :16].all()


@each_optimizer
def test_padding_is_not_taken_for_masked_rows(optimizer):
    padded = np.pad(GRADS[0], ((0, 8), (0, 0)))
    assert is_centred(ref.once(optimizer(0.1, vocab_axis=0, vocab_size=V), padded)[:V])


@pytest.mark.parametrize("scale", [1e-25, 1e30])
def test_the_gradients_scale_does_not_change_the_choice(scale):
    tx, grad = hh.paced(0.1, vocab_axis=0), GRADS[0] * np.float32(scale)
    assert is_centred(ref.once(tx, grad))
    assert not is_centred(ref.once(tx, np.abs(grad)))


@pytest.mark.mesh
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_mesh_makes_the_same_choice(kind):
    where = NamedSharding(jax.make_mesh((4, 2), ("a", "b"), (kind,) * 2), P("a", "b"))
    grads = [GRADS[0], np.abs(GRADS[1]), GRADS[2] * (np.arange(V) < V - 1)[:, None]]
    found = ref.steps(hh.paced(0.1, vocab_axis=1), [jax.device_put(x.T, where) for x in grads])
    assert [is_centred(x.T) for x in found] == [True, False, False]


@pytest.mark.parametrize("center", [None, True])
@pytest.mark.parametrize(
    "changed",
    [
        lambda z: loss(z) + 1e-4 * jnp.mean(jax.nn.logsumexp(z, axis=1) ** 2),
        lambda z: loss(30 * jnp.tanh(z / 30)),
    ],
    ids=["z-loss", "soft-cap"],
)
def test_rownorm_keeps_rare_rows_under_a_soft_cap_or_a_z_loss(changed, center):
    hidden, prior = ref.gaussian(256, D) + 1, np.linspace(4, -12, V)
    grad = jax.grad(lambda x: changed(hidden @ x.T + prior))(0.1 * ref.gaussian(V, D))
    rare = ref.lengths(grad)[:, 0] < np.linalg.norm(grad.mean(axis=0))
    assert rare.sum() > 20
    found = ref.once(hh.rownorm(1.0, eps=0, center=center, vocab_axis=0), grad)
    assert ref.error(ref.centre(found)[rare], -ref.centre(ref.unit(grad))[rare]) < 1e-4


@pytest.mark.parametrize("optimizer", [hh.paced, hh.hilbert, hh.rownorm, hh.sinkhorn])
def test_a_single_output_is_trained(optimizer):
    grad = GRADS[0][:1].T
    assert np.vdot(ref.once(optimizer(0.1), {"kernel": grad})["kernel"], grad) < 0


@pytest.mark.parametrize(
    "build",
    [
        *(functools.partial(x, 0.1, center=True) for x in (hh.paced, hh.hilbert, hh.rownorm)),
        hh.center_rows,
        hh.normalize_diameter,
    ],
)
def test_a_single_output_is_refused_where_it_would_be_centred(build):
    for tx, tokens in ((build(), 1), (build(vocab_size=1), 8)):
        with pytest.raises(ValueError, match="one output"):
            tx.init({"kernel": np.ones((D, tokens))})
