"""What every transformation promises Optax."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
from catalogue import FACTORIES, NAMES, each, make

import hilbert_head as hh

X = jnp.asarray(ref.small()) * 100
GRADS = [{"weight": X}, {"weight": X[::-1]}]


def run(tx, grads=GRADS, **extra):
    """Eager steps, which reuse each kernel's compilation from test to test."""
    state, out = tx.init(grads[0]), []
    for grad in grads:
        step, state = tx.update(grad, state, grads[0], **extra)
        out.append(step)
    return out, state


def close(a, b):
    assert ref.error(np.array(jax.tree.leaves(a)), np.array(jax.tree.leaves(b))) < 5e-3


@each
def test_wrappers(name):
    tx = make(name)
    expected = run(tx)[0]
    for wrapped in (optax.chain(tx), optax.named_chain(("head", tx))):
        close(run(wrapped, loss=1.0, unknown="ignored")[0], expected)
    close(ref.steps(optax.MultiSteps(tx, 2), [GRADS[0]] * 2 + [GRADS[1]] * 2)[1::2], expected)

    grads = [{"lm_head": g, "bias": jnp.ones(3), "frozen": None} for g in GRADS]
    masked = optax.masked(tx, {"lm_head": True, "bias": False, "frozen": None})
    for wrapped in (
        masked,
        optax.partition({"head": tx, "body": optax.identity()}, hh.head_labels),
    ):
        found = run(wrapped, grads)[0]
        chex.assert_trees_all_equal([step["lm_head"] for step in found], expected)
        assert found[1]["frozen"] is None
        np.testing.assert_array_equal(found[1]["bias"], 1)


@each
def test_none_leaves_and_empty_trees(name):
    assert run(make(name), [GRADS[0] | {"frozen": None}])[0][0]["frozen"] is None
    steps, state = run(make(name), [{}, {}])
    assert steps == [{}, {}]
    chex.assert_trees_all_equal_structs(state, make(name).init({}))


@pytest.mark.slow(but="^(?!hilbert)")
@each
def test_inject_hyperparams_under_scan_and_vmap(name):
    factory, options = FACTORIES[name]
    tx = optax.inject_hyperparams(factory)(**options)

    def scan(grads):
        return jax.lax.scan(lambda s, g: tx.update(g, s, g)[::-1], tx.init(GRADS[0]), grads)[1]

    found = jax.jit(jax.vmap(scan))({"weight": jnp.array([[X, X[::-1]], [X[::-1], X]])})["weight"]
    if name == "separate_exact":  # Thirty steps of ascent amplify rounding.
        assert ref.ratio(found[0, 0]) == pytest.approx(
            ref.ratio(run(make(name))[0][0]["weight"]), rel=0.1
        )
        return
    close(list(found[0]), run(make(name))[0])
    close(list(found[1]), run(make(name), GRADS[::-1])[0])


@each
def test_tree_map_params(name):
    tx = optax.partition({"head": make(name), "body": optax.sgd(0.1)}, hh.head_labels)
    params = {"lm_head": GRADS[0], "bias": jnp.ones(3)}
    marked = optax.tree_map_params(tx, lambda _: "parameter", tx.init(params))
    count = sum(isinstance(leaf, str) for leaf in jax.tree.leaves(marked))
    fields = getattr(make(name).init(GRADS[0]), "_asdict", dict)().values()
    assert count == sum(isinstance(field, dict) for field in fields)


@each
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_dtypes_and_state_never_change(name, dtype):
    with jax.enable_x64(dtype == "float64"):
        tx, grad = make(name), {"weight": X.astype(dtype)}
        state = jax.eval_shape(tx.init, grad)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(grad))
        step, after = jax.eval_shape(tx.update, grad, state, grad)
        assert step["weight"].dtype == dtype
        assert after == state


@pytest.mark.slow(but="^paced-|lean|rownorm")
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 0.02), ("bfloat16", 0.05), ("float64", 0.01)]
)
@pytest.mark.parametrize(
    "name", ["lean", "paced", "paced_floored", "hilbert", "rownorm", "sinkhorn"]
)
def test_other_dtypes_give_the_float32_answer(name, dtype, tolerance):
    with jax.enable_x64(dtype == "float64"):
        grad = X.astype(dtype)
        # Separation draws other random numbers in float64.
        tx = make(name, **{"max_shift": 0} if name == "hilbert" else {})
        found = ref.once(tx, {"weight": grad})["weight"]
    assert ref.error(found, ref.once(tx, {"weight": np.float32(grad)})["weight"]) < tolerance


@pytest.mark.parametrize("name", NAMES)
def test_compiles_once_and_lowers_for_accelerators(name):
    tx, traces = make(name), []

    @jax.jit
    def update(grad, state):
        traces.append(1)
        return tx.update(grad, state)

    state = tx.init(GRADS[0])
    update.trace(GRADS[0], state)
    update.trace(GRADS[1], run(tx)[1])
    assert len(traces) == 1
    for platform, allowed in [("tpu", {"HIGH", "HIGHEST"}), ("cuda", {"HIGHEST"})]:
        with jax.default_matmul_precision("high"):  # A product that names no precision takes this.
            text = jax.export.export(update, platforms=[platform])(GRADS[0], state).mlir_module()
        assert "callback" not in text
        for product in re.findall(r"stablehlo.dot_general.*", text):
            assert "algorithm" not in product  # XLA has none of these for a T4.
            precision = re.findall(r"precision = \[(\w+)", product) or ["DEFAULT"]
            in_16_bits = re.search(r"\(tensor<\w+f16>, tensor<\w+f16>\)", product)
            assert in_16_bits or precision[0] in allowed


@each
@pytest.mark.parametrize("padding", [1e6, np.nan])
def test_orientation_and_padding_change_nothing(name, padding):
    expected = run(make(name))[0][1]["weight"]
    widths = (0, 0), (0, 20)
    padded = [{"kernel": jnp.pad(g["weight"].T, widths, constant_values=padding)} for g in GRADS]
    found = run(make(name, vocab_size=300), padded)[0][1]["kernel"].T
    assert name == "monitor" or not found[300:].any()
    if name == "separate_exact":
        assert ref.ratio(found[:300]) == pytest.approx(ref.ratio(expected), rel=0.1)
    else:
        close(found[:300], expected)


@each
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_shows_and_can_be_skipped(name, bad):
    broken = {"weight": X.at[200, 3].set(bad)}
    step = run(make(name), [broken])[0][0]["weight"]
    assert not np.isfinite(step[200]).all()
    if np.isnan(bad):
        tx = optax.apply_if_finite(make(name), 3)
        skipped = ref.steps(tx, [GRADS[0], broken, GRADS[1]])
        assert not skipped[1]["weight"].any()
        close(skipped[2], run(make(name))[0][1])


@each
def test_strict_promotion_settings_change_nothing(name):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = run(make(name), GRADS[:1])[0]
    chex.assert_trees_all_equal(strict, run(make(name), GRADS[:1])[0])


@each
def test_a_traced_init_takes_parameters_in_host_memory(name):
    host = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    tx, offloaded = make(name), jax.device_put(GRADS[0], host)
    chex.assert_trees_all_equal(jax.jit(tx.init)(offloaded), tx.init(GRADS[0]))
    chex.assert_trees_all_equal_shapes(jax.eval_shape(tx.init, offloaded), tx.init(GRADS[0]))


@pytest.mark.slow(but="^(?!hilbert)")
# The exact diameter is a search, which JAX refuses to differentiate in reverse.
@pytest.mark.parametrize("name", [x for x in NAMES if "diameter_exact" not in x.values])
def test_derivatives_are_finite_beside_zero_tiny_and_padded_rows(name):
    tx, direction = make(name, vocab_size=298), ref.gaussian(*X.shape)

    def moved(x):
        return jnp.vdot(run(tx, [{"weight": x}])[0][0]["weight"], direction)

    derivative = jax.jit(jax.grad(moved))(X.at[7].set(0).at[8].mul(1e-20).at[9].mul(1e-30))
    assert np.isfinite(derivative).all()
    assert derivative.any()


@pytest.mark.slow(but="floored|rownorm|limit")
@pytest.mark.parametrize(
    "name",
    ["running_gram", "lean", "paced", "paced_floored", "rownorm", "sinkhorn", "limit_diameter"],
)
def test_derivatives_pass_through_injected_hyperparameters(name):
    factory, options = FACTORIES[name]
    direction = ref.gaussian(*X.shape)

    def derivative(tx):
        def moved(x, state):
            return jnp.vdot(tx.update({"weight": x}, state, GRADS[0])[0]["weight"], direction)

        return jax.jit(jax.grad(moved))(X, tx.init(GRADS[0]))

    close(derivative(optax.inject_hyperparams(factory)(**options)), derivative(make(name)))


@each
def test_zero_gives_zero(name):
    assert not run(make(name), [{"weight": 0 * X}])[0][0]["weight"].any()


@each
@pytest.mark.parametrize(
    ("params", "options", "error", "message"),
    [
        ({"bias": np.ones(3)}, {}, ValueError, r"'bias' \(3,\).*head_labels"),
        ({"kernel": np.ones((2, 3, 4))}, {}, ValueError, "jax.vmap"),
        ({"proj": np.ones((4, 9))}, {}, ValueError, "vocab_axis=0 if there are 4 tokens"),
        ({"kernel": np.ones((4, 9), int)}, {}, TypeError, "floating-point"),
        ({"kernel": np.ones((9, 4))}, {"vocab_size": 9}, ValueError, "only 4 tokens"),
    ],
)
def test_a_bad_leaf_is_refused_at_init(name, params, options, error, message):
    if name == "limit_diameter" and "bias" in params:  # It takes a bias, but no scalar.
        params, message = {"gain": np.ones(())}, "head_labels"
    with pytest.raises(error, match=message):
        make(name, **options).init(params)


_UNBOUNDED = [
    *[(name, "learning_rate") for name in ("lean", "paced", "hilbert", "rownorm", "sinkhorn")],
    *[("paced", option) for option in ("clip", "relative_eps", "weight_decay")],
    *[("running_gram", option) for option in ("damping", "max_gain")],
    ("rownorm", "eps"),
    ("sinkhorn", "update_rms"),
    ("row_rms", "clip"),
    ("limit_diameter", "max_diameter"),
]
_BAD_OPTIONS = [
    *[(name, "vocab_axis", bad) for name in FACTORIES for bad in (2, "0", True)],
    *[(name, "vocab_size", bad) for name in FACTORIES for bad in (0, 1.5)],
    *[
        (name, "beta", bad)
        for name in ("paced", "hilbert", "rownorm", "sinkhorn", "row_rms")
        for bad in (1, -0.1, None)
    ],
    *[("hilbert", "learning_rate", bad) for bad in (-1, "3e-4", np.nan, np.inf, np.ones(2))],
    *[("hilbert", "mu_dtype", bad) for bad in ("int8", "float16", "nonsense", jnp.zeros(()))],
    *[("newton_schulz", "ns_steps", bad) for bad in (0, 2.0)],
    *[
        (name, "relative_eps", bad)
        for name in ("paced", "row_rms")
        for bad in (-1e-9, np.nan, np.inf, "1")
    ],
    *[(name, "max_shift", 1e20) for name in ("hilbert", "separate_rows")],
    *[("sinkhorn", "threshold", bad) for bad in (-0.1, 1, np.nan)],
    *[
        (name, option, bad)
        for name, option in _UNBOUNDED
        for bad in (1e39, 3e38, 10**400, np.float64(1e300))
    ],
    ("paced", "clip", 1e-50),
    ("paced", "beta", 1 - 1e-12),
    ("paced", "vocab_size", 2**31),
    ("row_rms", "fisher", 1.0),
    ("running_gram", "max_gain", 0),
    ("limit_diameter", "beta", 1),
    ("rownorm", "center", 0),
    ("sinkhorn", "update_rms", 0),
    ("hilbert", "center", "no"),
    ("hilbert", "max_shift", -1),
    ("hilbert", "weight_decay", -1),
    ("rownorm", "eps", -1),
    ("row_rms", "clip", 0),
    ("paced", "clip", 0),
    ("paced", "carry", None),
    ("lean", "monitor", 1),
    ("lean", "weight_decay", -1),
    ("paced_no_carry", "beta", 0.5),
    ("limit_diameter", "max_diameter", -1),
    ("running_gram", "decay", 1),
    ("running_gram", "damping", 0),
    ("running_gram", "every", 0),
    ("separate_rows", "seed", 0.5),
    ("separate_rows", "max_shift", True),
    ("normalize_diameter", "exact", 1),
    ("monitor", "exact_every", -1),
]


def test_a_bad_option_is_refused_when_built():
    for name, option, value in _BAD_OPTIONS:
        with pytest.raises((TypeError, ValueError), match=option):
            make(name, **{option: value})


@pytest.mark.slow(but="paced-clip")
@pytest.mark.parametrize(("name", "option"), _UNBOUNDED)
def test_the_largest_option_that_is_accepted_gives_a_finite_update(name, option):
    assert np.isfinite(run(make(name, **{option: 1e32}))[0][1]["weight"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hilbert", "separate_rows"])
def test_the_largest_shift_that_is_accepted_gives_a_finite_update(name):
    assert np.isfinite(run(make(name, max_shift=9e11))[0][1]["weight"]).all()


def test_a_traced_axis_names_the_remedy():
    tx = optax.inject_hyperparams(hh.rownorm)(0.1, vocab_axis=0)
    with pytest.raises(TypeError, match="static_args='vocab_axis'"):
        jax.jit(tx.update)(X, tx.init(X), X)
    tx = optax.inject_hyperparams(hh.rownorm, "vocab_axis")(0.1, vocab_axis=0, mu_dtype="bfloat16")
    assert jax.jit(tx.update)(X, tx.init(X), X)[1].inner_state.momentum.dtype == jnp.bfloat16
