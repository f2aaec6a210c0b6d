"""`hilbert_head.keras`, against a stock optimizer for the body and the Optax rule for the head."""

import logging
import re
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
import reference as ref

import hilbert_head as hh

keras = pytest.importorskip("keras")
V, D, LR = 96, 16, 0.01
TOKENS = np.random.default_rng(0).integers(V, size=(32, 8)).astype(np.int32)
TARGETS = TOKENS * 7 % V
AdamW = keras.optimizers.AdamW
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
both_rules = pytest.mark.parametrize("rule", ["paced", "lean"])


def with_head(rule):
    return getattr(hh.keras, f"with_{rule}_head")


@keras.saving.register_keras_serializable("tests")
class Reversible(keras.layers.Layer):
    """The variables of KerasHub's `ReversibleEmbedding`."""

    def __init__(self, tied, **options):
        super().__init__(**options)
        self.tied, normal = tied, keras.initializers.RandomNormal(stddev=0.3, seed=1)
        with keras.name_scope(self.name, caller=self):
            self.embeddings = self.add_weight((V, D), normal, name="embeddings")
            if not tied:
                self.reverse = self.add_weight((D, V), normal, name="reverse_embeddings")
        self.built = True

    def call(self, x, reverse=False):
        if not reverse:
            return keras.ops.take(self.embeddings, keras.ops.cast(x, "int32"), axis=0)
        return x @ (keras.ops.transpose(self.embeddings) if self.tied else self.reverse.value)

    def get_config(self):
        return super().get_config() | {"tied": self.tied}


def new_model(tied=False):
    tokens, table = keras.Input((8,), dtype="int32"), Reversible(tied, name="token_embedding")
    glorot = keras.initializers.GlorotUniform(seed=2)
    x = keras.layers.Dense(D, "tanh", kernel_initializer=glorot, name="mlp")(table(tokens))
    return keras.Model(tokens, table(x, reverse=True))


def compiled(optimizer, tied=False, rule="paced", **options):
    model = new_model(tied)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(with_head(rule)(optimizer, model, **options), loss)
    return model


def fit(model, epochs=1, **options):
    history = model.fit(TOKENS, TARGETS, 8, epochs, verbose=0, shuffle=False, **options).history
    return history["loss"]


class Ramp(keras.optimizers.schedules.LearningRateSchedule):
    """Like many users' schedules, it has no `get_config`."""

    def __call__(self, step):
        return LR * (1 + step) / 4


def without_decay_of(name):
    optimizer = AdamW(LR, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=[name])
    return optimizer


# Each has an optimizer, and the learning rate and weight decay that its head must get.
CASES = {
    "plain": (lambda: AdamW(LR, weight_decay=0.5), LR, 0.5),
    "excluded head": (lambda: without_decay_of("reverse"), LR, 0),
    "excluded bias": (lambda: without_decay_of("bias"), LR, 0.5),
    "schedule": (lambda: keras.optimizers.Adam(Ramp()), Ramp(), 0),
    "accumulation": (
        lambda: keras.optimizers.Nadam(Ramp(), gradient_accumulation_steps=2),
        lambda step: Ramp()(2 * step + 1),  # Keras's schedules count micro-batches.
        0,
    ),
    "loss scale": (lambda: keras.optimizers.RMSprop(LR, epsilon=1.0, loss_scale_factor=8.0), LR, 0),
}


@pytest.mark.slow(but="^(?!accumulation-lean)")
@both_rules
@pytest.mark.parametrize("case", CASES)
def test_the_body_is_the_stock_optimizers_and_the_head_is_the_rules(case, rule):
    (make, rate, decay), ours, stock = CASES[case], new_model(), new_model()
    optimizer, plain = with_head(rule)(make(), ours), make()
    tx = getattr(hh, rule)(rate, weight_decay=decay, vocab_axis=1)
    if plain.gradient_accumulation_steps:
        tx = optax.MultiSteps(tx, plain.gradient_accumulation_steps)
    head = start = ours.weights[1].value
    state = tx.init(head)
    for step in range(4):
        grads = [ref.gaussian(*x.shape, seed=step) for x in ours.weights]
        optimizer.apply(grads, ours.weights)
        plain.apply(grads, stock.weights)
        update, state = tx.update(grads[1], state, head)
        head += update
    assert ref.error(ours.weights[1].value - start, head - start) < 1e-4
    for i in (0, 2, 3):
        np.testing.assert_allclose(ours.weights[i], stock.weights[i], atol=1e-6)
    assert int(optimizer.iterations) == int(plain.iterations)


def test_ema_averages_the_head_too():
    model, seen = new_model(), []
    optimizer = hh.keras.with_paced_head(AdamW(LR, use_ema=True, ema_momentum=0.5), model)
    for step in range(2):
        optimizer.apply([ref.gaussian(*x.shape, seed=step) for x in model.weights], model.weights)
        seen.append(model.get_weights())
    optimizer.finalize_variable_values(model.weights)
    for found, first, second in zip(model.get_weights(), *seen, strict=True):
        np.testing.assert_allclose(found, (first + second) / 2, atol=1e-6)


def test_global_clipping_counts_the_heads_gradient():
    model = new_model()
    sgd = keras.optimizers.SGD(1.0, global_clipnorm=1.0)
    optimizer = hh.keras.with_paced_head(sgd, model, learning_rate_factor=LR)
    grads = [np.ones(x.shape, "float32") for x in model.weights]
    optimizer.apply(grads, model.weights)
    np.testing.assert_allclose(model.weights[3], -(model.count_params() ** -0.5), rtol=1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_fit_learns_and_only_an_untied_head_is_centred(tied, caplog):
    with caplog.at_level(logging.INFO, "hilbert_head"):
        model = compiled(keras.optimizers.Adam(LR), tied, monitor=True, learning_rate_factor=3)
    assert f"embeddings' {(V, D) if tied else (D, V)}" in caplog.text
    assert "= 0.24." in caplog.text
    head = model.weights[0 if tied else 1]
    before, losses = head.numpy(), fit(model, 8)
    assert losses[-1] < losses[0] / 2
    assert (np.abs((head.numpy() - before).mean(0 if tied else 1)).max() > 1e-3) == tied
    assert 0.2 < hh.read_geometry(model.optimizer.head_state)["diameter_bound"] <= 0.2401


@pytest.mark.slow(but="True")
@pytest.mark.parametrize("tied", [False, True])
def test_fit_learns_with_lean_and_keeps_the_logged_bound(tied, caplog):
    with caplog.at_level(logging.INFO, "hilbert_head"):
        model = compiled(keras.optimizers.Adam(3 * LR), tied, "lean", monitor=True)
    choice = "tokens on axis 0, tied" if tied else "tokens on axis 1, untied"
    bound = float(re.search(rf"lean trains .*{choice}\..* = (.*)\.", caplog.text)[1])
    losses = fit(model, 8)
    assert losses[-1] < losses[0] / 2
    assert isinstance(model.optimizer.head_state, hh.LeanState)
    assert 0 < hh.read_geometry(model.optimizer.head_state)["diameter_bound"] <= 1.01 * bound


def test_a_callback_sets_the_learning_rate_of_both():
    model = compiled(AdamW(LR))
    fit(model)
    before = model.get_weights()
    fit(model, callbacks=[keras.callbacks.LearningRateScheduler(lambda _: 0.0)])
    assert all(map(np.array_equal, before, model.get_weights()))


@pytest.mark.slow(but="paced|mixed_float16")
@both_rules
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy, rule):
    keras.config.set_dtype_policy(policy)
    try:
        model = compiled(AdamW(3 * LR), rule=rule, monitor=rule == "lean")
    finally:
        keras.config.set_dtype_policy("float32")
    scaled = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert scaled == (policy == "mixed_float16")
    losses = fit(model, 8)
    figures = hh.read_geometry(model.optimizer.head_state)
    assert 0 < figures["cut_share"] < 1 if rule == "paced" else figures["diameter_bound"] > 0
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow(but="paced|keras")
@both_rules
@pytest.mark.parametrize("file", ["a.weights.h5", "a.keras"])
def test_a_saved_run_resumes_exactly(file, rule, tmp_path):
    def job():
        options = {"relative_eps": 1.0} if rule == "paced" else {"vocab_size": V - 1}
        return compiled(AdamW(LR, gradient_accumulation_steps=3), rule=rule, **options)

    model, path = job(), tmp_path / file
    fit(model)
    if path.suffix == ".keras":
        model.save(path)
        resumed = keras.saving.load_model(path)
    else:
        model.save_weights(path)
        resumed = job()
        resumed.optimizer.build(resumed.trainable_weights)
        resumed.load_weights(path)
    assert fit(model, 2) == fit(resumed, 2)
    assert all(map(np.array_equal, model.get_weights(), resumed.get_weights()))


SUBCLASS = f"""
import keras
import hilbert_head.keras

@keras.saving.register_keras_serializable("tests")
class Bigram(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.table, self.out = keras.layers.Embedding({V}, {D}), keras.layers.Dense({V})

    def call(self, x):
        return self.out(self.table(x))
"""


@pytest.mark.slow
def test_a_subclassed_model_with_unnamed_layers_loads_in_a_new_process(tmp_path):
    exec(SUBCLASS, names := {})
    model = [names["Bigram"]() for _ in range(2)][1]  # So that its layers' names have numbers.
    model(TOKENS)
    optimizer = hh.keras.with_paced_head(AdamW(LR), model, mu_dtype=jax.numpy.bfloat16)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    fit(model)
    model.save(path := tmp_path / "a.keras")
    program = f"""{SUBCLASS}
state = keras.saving.load_model({str(path)!r}).optimizer.head_state
assert state.count == 4 and [x.dtype for x in state.debt.values()] == ["bfloat16"]"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("excluded", [True, False])
def test_under_muon_the_head_has_the_rate_and_decay_that_it_had(excluded):
    def muon():
        options = {"exclude_embeddings": excluded, "weight_decay": 0.5, "adam_lr_ratio": 0.1}
        found = keras.optimizers.Muon(LR, **options)
        if hasattr(found, "adam_weight_decay"):  # Keras 3.11 has one decay for both.
            found.adam_weight_decay = 0.2
        return found

    def moved(wrap, scale):
        model = new_model()
        before, grads = model.get_weights()[1], [ref.gaussian(*x.shape) for x in model.weights]
        wrap(model).apply([scale * x for x in grads], model.weights)
        return model.get_weights()[1] - before

    def ours(model):
        return hh.keras.with_paced_head(muon(), model, learning_rate_factor=None if excluded else 1)

    assert ref.error(moved(ours, 0), moved(lambda _: muon(), 0)) < 1e-3
    wanted = ref.once(hh.paced(LR * (0.1 if excluded else 1), vocab_axis=1), ref.gaussian(D, V))
    assert ref.error(moved(ours, 1) - moved(ours, 0), wanted) < 1e-3


class Preset(AdamW):
    """A subclass that leaves the update alone."""


class Halved(AdamW):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


class Unknown(keras.optimizers.Optimizer):
    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, learning_rate * gradient)


def maker(name, **options):
    return lambda rate: getattr(keras.optimizers, name)(rate, **options)


IN_ADAMS_UNITS = {x: maker(x) for x in ("Adam", "AdamW", "Adamax", "Nadam", "Lion", "RMSprop")}
IN_ADAMS_UNITS |= {"Muon's Adam": maker("Muon", adam_lr_ratio=1), "subclass": Preset}
IN_OTHER_UNITS = {x: maker(x) for x in ("SGD", "Adadelta", "Adagrad", "Adafactor", "Ftrl", "Lamb")}
IN_OTHER_UNITS |= {"momentum": maker("RMSprop", momentum=0.9), "own": Halved, "unknown": Unknown}
if hasattr(keras.optimizers.Muon(), "rms_rate"):
    IN_ADAMS_UNITS["Muon"] = maker("Muon", exclude_embeddings=False)
    IN_OTHER_UNITS["Muon"] = maker("Muon", exclude_embeddings=False, rms_rate=None)
else:
    IN_OTHER_UNITS["Muon"] = maker("Muon", exclude_embeddings=False)


@pytest.mark.parametrize("name", IN_ADAMS_UNITS)
def test_a_rate_in_adams_units_goes_to_the_head(name):
    optimizer = hh.keras.with_paced_head(IN_ADAMS_UNITS[name](LR), new_model())
    assert optimizer.get_config()["learning_rate_factor"] == 1


@pytest.mark.slow(but="paced|SGD")
@both_rules
@pytest.mark.parametrize("name", IN_OTHER_UNITS)
def test_a_rate_in_other_units_raises_and_shows_a_call_that_works(name, rule):
    names = {"optimizer": IN_OTHER_UNITS[name](0.5), "model": new_model()}
    with pytest.raises(ValueError, match="Adam's units") as error:
        with_head(rule)(**names)
    call = re.search(rf"with_{rule}_head\(.*?\)", str(error.value))[0]
    optimizer = eval(call, vars(hh.keras) | names)
    assert optimizer.get_config()["learning_rate_factor"] == pytest.approx(1e-3 / 0.5)


@both_rules
def test_with_a_factor_the_head_follows_the_schedule_and_decays_as_it_did(rule):
    model, sgd = new_model(), keras.optimizers.SGD(Ramp(), weight_decay=0.5)
    with pytest.raises(ValueError, match="1e-3 / peak_learning_rate"):
        with_head(rule)(sgd, model)
    optimizer = with_head(rule)(sgd, model, learning_rate_factor=0.1)
    tx = getattr(hh, rule)(lambda step: 0.1 * Ramp()(step), vocab_axis=1)
    head = start = model.weights[1].value
    state = tx.init(head)
    for step in range(3):
        grads = [ref.gaussian(*x.shape, seed=step) for x in model.weights]
        optimizer.apply(grads, model.weights)
        update, state = tx.update(grads[1], state, head)
        head = head * (1 - 0.5 * Ramp()(step)) + update
    assert ref.error(model.weights[1].value - start, head - start) < 1e-4


def test_an_optimizer_that_would_lose_something_is_refused():
    class Scaled(keras.optimizers.SGD):
        def __init__(self, factor=1.0, **options):
            super().__init__(**options)
            self.factor = factor

    class ScheduleFreeSGD(keras.optimizers.SGD):
        pass

    class Centralized(AdamW):
        def apply(self, grads, trainable_variables=None):
            return super().apply([x - x.mean() for x in grads], trainable_variables)

    class OwnLossScale(keras.optimizers.LossScaleOptimizer):
        pass

    for optimizer, message in [
        (OwnLossScale(AdamW()), "around the result"),
        (Scaled(0.1), "lose its factor"),
        (ScheduleFreeSGD(), "schedule"),
        (Centralized(), "own apply.*update_step"),
    ]:
        with pytest.raises(TypeError, match=message):
            hh.keras.with_paced_head(optimizer, new_model())


@pytest.mark.parametrize("method", ["_use_weight_decay", "_apply_weight_decay"])
def test_a_subclass_that_decides_its_own_decay_must_state_the_heads(method):
    undecayed = type("Undecayed", (AdamW,), {method: lambda self, _: False})
    with pytest.raises(ValueError, match=f"own {method}.*weight_decay="):
        hh.keras.with_paced_head(undecayed(LR, weight_decay=0.5), new_model())
    optimizer = hh.keras.with_paced_head(undecayed(LR), new_model(), weight_decay=0)
    assert optimizer.get_config()["options"]["weight_decay"] == 0


def test_a_constraint_acts_once():
    class Raise(keras.constraints.Constraint):
        def __call__(self, x):
            return x + 1

    model = new_model()
    model.weights[3].constraint = Raise()
    optimizer = hh.keras.with_paced_head(AdamW(LR), model)
    optimizer.apply([np.zeros(x.shape, "float32") for x in model.weights], model.weights)
    np.testing.assert_array_equal(model.weights[3], np.ones(D))


def test_the_output_size_tells_a_tie_from_a_classifier(caplog):
    tokens, table = keras.Input((8,), dtype="int32"), Reversible(True, name="first")
    x = table(tokens) + keras.layers.Embedding(8, D)(tokens)
    with caplog.at_level(logging.INFO, "hilbert_head"):
        hh.keras.with_paced_head(AdamW(LR), keras.Model(tokens, table(x, reverse=True)))
    assert "trains 'first/embeddings'" in caplog.text
    with pytest.raises(ValueError, match="keep your plain optimizer"):
        hh.keras.with_paced_head(AdamW(LR), keras.Model(tokens, keras.layers.Dense(D)(x)))


@pytest.mark.slow(but="paced")
@both_rules
def test_a_bfloat16_head_takes_small_steps(rule):
    def moved(dtype):
        layers = keras.layers.Embedding(V, 256), keras.layers.Dense(V, dtype=dtype, name="lm_head")
        model = keras.Sequential([keras.Input((8,)), *layers])
        optimizer, head = with_head(rule)(AdamW(3e-5), model), layers[1].kernel
        head.assign(np.full(head.shape, 0.09375))
        grads = [ref.gaussian(*x.shape).astype(x.dtype) for x in model.weights]
        for _ in range(4):
            optimizer.apply(grads, model.weights)
        return np.vdot(ref.wide(head.numpy()) - 0.09375, ref.wide(grads[1]))

    assert moved("bfloat16") == pytest.approx(moved("float32"), rel=0.1)


@pytest.mark.parametrize("options", [{"carry": False}, {"rule": "lean"}], ids=["paced", "lean"])
def test_the_head_has_no_moments(options):
    model = compiled(AdamW(LR), **options)
    model.optimizer.build(model.trainable_weights)
    assert (D, V) not in [x.shape for x in model.optimizer.variables]


@pytest.mark.mesh
@pytest.mark.slow(but="paced")
@both_rules
def test_on_a_mesh_it_trains_alike_and_large_arrays_stay_sharded(rule):
    mesh = keras.distribution.DeviceMesh((2, 4), ("batch", "model"), jax.devices())
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["token_embedding/reverse_embeddings"] = ("batch", "model")
    distribution = keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")
    with distribution.scope():
        model = compiled(AdamW(LR), rule=rule)
        losses = fit(model, 2)
    large = [x.value for x in model.weights + model.optimizer.variables if x.shape == (D, V)]
    shards = [x.addressable_shards[0].data.shape for x in large]
    assert shards == [(D // 2, V // 4)] * (2 if rule == "paced" else 1)
    np.testing.assert_allclose(losses, fit(compiled(AdamW(LR), rule=rule), 2), rtol=1e-4)


@both_rules
def test_bad_input_names_the_remedy(rule, monkeypatch):
    model, built, frozen = new_model(), AdamW(), new_model()
    built.build(model.weights)
    frozen.weights[1].trainable = False
    hidden = keras.layers.Embedding(V, D)(tokens := keras.Input((8,)))
    twins = keras.Model(tokens, [keras.layers.Dense(V)(hidden) for _ in range(2)])
    for arguments, message in [
        (("adamw", model), "Keras optimizer"),
        ((keras.optimizers.LossScaleOptimizer(AdamW()), model), "around the result"),
        ((with_head(rule)(AdamW(), model), model), "wraps another"),
        ((AdamW(), twins), rf"with_{rule}_head\(\.\.\., head="),
        ((built, model), "new one"),
        ((AdamW(), keras.Sequential([keras.layers.Dense(3)])), "Build it"),
        ((AdamW(), frozen), "reverse_embeddings.*keep your plain optimizer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            with_head(rule)(*arguments)
    with pytest.raises(ValueError if rule == "paced" else TypeError, match="clip"):
        with_head(rule)(AdamW(), model, clip=0)
    with pytest.raises(RuntimeError, match=f"with_{rule}_head"):
        with_head(rule)(AdamW(), model).exclude_from_weight_decay(var_names=["bias"])
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=jax"):
        with_head(rule)(AdamW(), model)


def test_importing_the_library_imports_no_keras():
    program = "import sys, hilbert_head; assert 'keras' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
