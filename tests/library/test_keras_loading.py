"""A Keras model that changed after it got its optimizer loads, and its head is still the head."""

import logging
import pickle
import warnings

import numpy as np
import pytest

import hilbert_head as hh

keras = pytest.importorskip("keras")
V, D, LR = 12, 4, 0.01
TOKENS = np.random.default_rng(0).integers(V, size=(8, 3)).astype(np.int32)
Dense, Embedding = keras.layers.Dense, keras.layers.Embedding
pytestmark = pytest.mark.filterwarnings("ignore:Skipping variable loading")
both_rules = pytest.mark.parametrize("rule", ["paced", "lean"])


def new_layers(named=False):
    """A table, a hidden layer, a twin of the head, and the head."""
    names = ["embed", "mlp", "twin", "lm_head"] if named else [None] * 4
    sizes = zip((D, V, V), names[1:], strict=True)
    return [Embedding(V, D, name=names[0]), *(Dense(n, name=name) for n, name in sizes)]


def logits(layers, tokens):
    table, mlp, twin, head = layers
    x = mlp(table(tokens))
    return twin(x) + head(x)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    """Each loading numbers its layers afresh, and makes them all trainable but `frozen`."""

    def __init__(self, frozen=None, **options):
        super().__init__(**options)
        self.parts, self.frozen = new_layers(), frozen
        if frozen is not None:
            self.parts[frozen].trainable = False

    def call(self, tokens):
        return logits(self.parts, tokens)

    def get_config(self):
        return super().get_config() | {"frozen": self.frozen}


@keras.saving.register_keras_serializable("tests")
class Tied(Embedding):
    def call(self, tokens):
        return super().call(tokens) @ keras.ops.transpose(self.embeddings)

    def compute_output_shape(self, shape):
        return (*shape, V)

    def compute_output_spec(self, tokens):
        return keras.KerasTensor((*tokens.shape, V))


@keras.saving.register_keras_serializable("tests")
class Nameless(Dense):
    def get_config(self):
        return {"units": self.units}


def new_model(kind):
    tokens = keras.Input((3,), dtype="int32")
    if kind == "subclassed":
        model = Subclassed()
        model(TOKENS)
        return model
    if kind == "sequential":  # Its first hidden layer has the head's shape.
        return keras.Sequential([tokens, Embedding(V, D), Dense(V), Dense(D), Dense(V)])
    return keras.Model(tokens, logits(new_layers(named=kind == "named"), tokens))


def layers_of(model):
    return [x for x in model.layers if x.weights]


def wrap(model, heads=(3,), scaled=False, built=True, body=None, rule="paced", **options):
    """Compiles it, and fills the state with numbers that tell the variables apart."""
    paths = [layers_of(model)[i].weights[0].path for i in heads]
    body = body or keras.optimizers.AdamW(LR)
    optimizer = getattr(hh.keras, f"with_{rule}_head")(body, model, head=paths, **options)
    model.compile(keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer, "mse")
    if built:
        model.optimizer.build(model.trainable_variables)
        for i, variable in enumerate(model.optimizer.variables):
            if variable.ndim or variable.name == "iteration":
                variable.assign(np.full(variable.shape, i + 1))
    return model


def heads_of(model):
    """The layers that the rule trains, by their positions. None if training would raise."""
    parts = getattr(model.optimizer, "inner_optimizer", model.optimizer)._parts
    owners = {id(x): i for i, layer in enumerate(layers_of(model)) for x in layer.weights}
    assert all(x.name in ("kernel", "embeddings") for x in parts.heads.values())
    return None if parts.ambiguous else [owners[id(x)] for x in parts.heads.values()]


def state_of(model):
    return [x.numpy().tolist() for x in model.optimizer.variables]


def is_fresh(model):
    return not any(x.numpy().any() for x in model.optimizer.variables if x.ndim)


def change(model, action, index):
    layer = layers_of(model)[index]
    if action == "lora":
        layer.enable_lora(D)  # At this rank its second factor has the head's shape.
    elif action in ("int8", "float8"):
        layer.quantize(action)
    else:
        layer.trainable = action == "unfreeze"


def fit(model):
    """Whether each layer moved in one step."""
    before = [[x.numpy() for x in layer.weights] for layer in layers_of(model)]
    model.fit(TOKENS, np.eye(V)[TOKENS], verbose=0)
    pairs = zip(before, layers_of(model), strict=True)
    return [not all(map(np.array_equal, old, layer.get_weights())) for old, layer in pairs]


@pytest.fixture
def reload(tmp_path, monkeypatch):
    def save_and_load(model, version=None):
        """With a version, the file lacks what that version did not write."""
        since = {"0.4.0": ["rule", "peers"], "0.3.0": ["rule", "peers", "positions"]}
        lacks = since[version] if version else []
        get_config = hh.keras.PacedHead.get_config
        with monkeypatch.context() as patch:
            patch.setattr(
                hh.keras.PacedHead,
                "get_config",
                lambda x: {key: value for key, value in get_config(x).items() if key not in lacks},
            )
            model.save(tmp_path / "model.keras")
        return keras.saving.load_model(tmp_path / "model.keras")

    return save_and_load


@pytest.mark.slow(but="^(built|scaled)-[13]-(unfreeze|lora|int8)-sequential|^unbuilt-3-freeze")
@pytest.mark.parametrize("kind", ["sequential", "named", "unnamed"])
@pytest.mark.parametrize("action", ["freeze", "unfreeze", "lora", "int8"])
@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize("state", ["built", "unbuilt", "scaled"])
def test_any_change_to_any_layer(kind, action, index, state, reload):
    model = new_model(kind)
    layers_of(model)[index].trainable = action != "unfreeze" or index == 3
    wrap(model, scaled=state == "scaled", built=False)
    layers_of(model)[index].trainable = action != "unfreeze"
    if state != "unbuilt":
        model.optimizer.build(model.trainable_variables)
    change(model, action, index)
    for _ in range(2):
        model = reload(model)
        assert heads_of(model) == ([] if index == 3 and action != "unfreeze" else [3])


@pytest.mark.parametrize(
    ("rule", "version"), [("lean", None), ("paced", None), ("paced", "0.4.0"), ("paced", "0.3.0")]
)
@pytest.mark.parametrize("scaled", [False, True])
def test_an_unchanged_model_keeps_its_rule_and_state(rule, version, scaled, reload):
    model = new_model("unnamed")
    change(model, "freeze", 2)
    wrap(model, scaled=scaled, rule=rule)
    with warnings.catch_warnings(action="error", category=UserWarning):
        loaded = reload(reload(model, version))
    assert heads_of(loaded) == [3] and state_of(loaded) == state_of(model)
    assert type(loaded.optimizer.head_state) is (hh.LeanState if rule == "lean" else hh.PacedState)


def test_the_config_names_the_rule_and_an_unknown_one_is_refused():
    stored = keras.optimizers.serialize(wrap(new_model("named"), rule="lean").optimizer)
    assert stored["registered_name"] == "hilbert_head>PacedHead"
    assert stored["config"]["rule"] == "lean"
    assert stored["config"]["options"] == {"weight_decay": 0.004, "vocab_axis": 1}
    stored["config"]["rule"] = "later"
    with pytest.raises(ValueError, match=r"'later'\. Upgrade hilbert_head"):
        keras.optimizers.deserialize(stored)


@pytest.mark.parametrize(("saved", "rule"), [("paced", "lean"), ("lean", "paced")])
def test_the_other_rules_state_is_skipped(saved, rule, tmp_path):
    source, model = wrap(new_model("named"), rule=saved), new_model("named")
    wrap(model, rule=rule, built=False).optimizer.build(model.trainable_variables)
    source.save_weights(tmp_path / "a.weights.h5")
    with pytest.warns(UserWarning, match=f"Skipping variable loading for optimizer '{rule}_head"):
        model.load_weights(tmp_path / "a.weights.h5")
    assert is_fresh(model) and all(map(np.array_equal, model.get_weights(), source.get_weights()))


@pytest.mark.parametrize("kind", ["named", "unnamed"])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_twin_that_takes_the_heads_place_gets_neither_its_rule_nor_its_state(
    kind, scaled, reload
):
    model = new_model(kind)
    change(model, "freeze", 2)
    model = reload(wrap(model, scaled=scaled))
    for trained, frozen in ((2, 3), (3, 2)):
        change(model, "unfreeze", trained)
        change(model, "freeze", frozen)
        with pytest.warns(UserWarning, match="Skipping variable loading"):
            model = reload(model)
        assert heads_of(model) == [3] * (trained == 3) and is_fresh(model)


@pytest.mark.parametrize("scaled", [False, True])
def test_one_of_two_heads_is_frozen_and_then_the_other(scaled, reload):
    model = wrap(new_model("unnamed"), heads=(2, 3), scaled=scaled, built=False)
    change(model, "freeze", 2)
    model = reload(model)
    assert heads_of(model) == [3]
    (debt,) = (x for x in model.optimizer.variables if x.name.startswith("head_debt"))
    debt.assign(np.ones(debt.shape))
    change(model, "unfreeze", 2)
    change(model, "freeze", 3)
    model = reload(model)
    assert heads_of(model) == [2] and is_fresh(model)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_state_with_as_many_variables_but_other_shapes_is_skipped(scaled, reload):
    model = wrap(new_model("named"), scaled=scaled)
    change(model, "freeze", 0)
    change(model, "lora", 1)
    with pytest.warns(UserWarning, match="built on other variables"):
        loaded = reload(model)
    assert heads_of(loaded) == [3] and is_fresh(loaded)


@pytest.mark.parametrize("action", ["freeze", "lora"])
def test_a_tied_head(action, reload):
    layers = keras.Input((3,), dtype="int32"), Tied(V, D), Dense(V)
    model = reload(wrap(keras.Sequential(layers), heads=(0,)))
    change(model, action, 1)
    model = reload(model)
    assert heads_of(model) == [0]
    change(model, action, 0)
    assert heads_of(reload(model)) == []


@pytest.mark.parametrize(("action", "index"), [("freeze", 2), ("freeze", 3), ("lora", 3)])
def test_a_subclassed_model_forgets_the_change_but_not_its_head(action, index, reload):
    model = wrap(new_model("subclassed"))
    change(model, action, index)
    assert heads_of(reload(reload(model))) == [3]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("head", [2, 3])
@pytest.mark.parametrize(("frozen", "twin"), [(2, 3), (3, 2)])
def test_a_subclassed_model_that_comes_back_with_the_other_twin_frozen(
    frozen, twin, head, scaled, reload
):
    model = Subclassed(frozen)
    model(TOKENS)
    change(model, "unfreeze", frozen)
    wrap(model, heads=(head,), scaled=scaled, built=False)
    change(model, "freeze", twin)
    model.optimizer.build(model.trainable_variables)
    loaded = reload(model)
    assert heads_of(loaded) is None
    with pytest.raises(ValueError, match="compile=False"):
        fit(loaded)


@pytest.mark.parametrize(("frozen", "head"), [(2, 3), (3, 2)])
def test_a_subclassed_model_that_freezes_the_twin_itself(frozen, head, reload):
    model = Subclassed(frozen)
    model(TOKENS)
    loaded = reload(reload(wrap(model, heads=(head,))))
    assert heads_of(loaded) == [head] and state_of(loaded) == state_of(model)


@pytest.mark.parametrize("version", [None, "0.4.0"])
def test_a_head_whose_config_leaves_out_its_name(version, reload):
    layers = keras.Input((3,), dtype="int32"), Embedding(V, D), Nameless(V, name="lm_head")
    model = wrap(keras.Sequential(layers), heads=(1,))
    loaded = reload(reload(model, version))
    assert heads_of(loaded) == [1] and state_of(loaded) == state_of(model)


@both_rules
def test_a_model_whose_head_is_unclear_loads_and_refuses_to_train(rule, reload):
    model = Subclassed(frozen=3)
    model(TOKENS)
    change(model, "unfreeze", 3)
    loaded = reload(wrap(model, rule=rule))
    np.testing.assert_allclose(loaded(TOKENS), model(TOKENS))
    with pytest.raises(ValueError, match=f"Cannot tell.*compile=False.*with_{rule}_head"):
        fit(loaded)


@pytest.mark.slow(but="3-freeze|1-lora-paced")
@both_rules
@pytest.mark.parametrize("action", ["freeze", "lora", "float8"])
@pytest.mark.parametrize("index", [1, 3])
def test_training_goes_on_after_loading(action, index, rule, reload):
    model = wrap(new_model("sequential"), rule=rule)
    change(model, action, index)
    loaded = reload(model)
    assert fit(loaded) == [i != index or action != "freeze" for i in range(4)]
    if index == 3 and action != "float8":
        with pytest.raises(AttributeError, match=f"Make it trainable.*with_{rule}_head"):
            _ = loaded.optimizer.head_state
    else:
        assert heads_of(loaded) == [3] and loaded.optimizer.head_state.count > 0


@pytest.mark.filterwarnings("ignore:Layer InputLayer")
def test_a_model_that_is_wholly_frozen_or_quantized_loads(reload):
    frozen, quantized = (wrap(new_model("named")) for _ in range(2))
    frozen.trainable = False
    quantized.quantize("int8")
    for model in (frozen, quantized):
        loaded = pickle.loads(pickle.dumps(reload(model)))
        assert heads_of(loaded) == []
        np.testing.assert_allclose(loaded(TOKENS), model(TOKENS))


@both_rules
@pytest.mark.parametrize("action", ["freeze", "lora", "int8"])
def test_a_head_that_stops_training_before_the_optimizer_is_built(action, rule, caplog):
    model = wrap(new_model("named"), built=False, rule=rule)
    change(model, action, 3)
    with caplog.at_level(logging.INFO, "hilbert_head"):
        model.optimizer.build(model.trainable_variables)
    assert heads_of(model) == [] and f"{rule} does not train ['lm_head/kernel']" in caplog.text


@both_rules
def test_swapping_layers_under_a_built_optimizer_raises(rule):
    model = new_model("named")
    change(model, "freeze", 2)
    wrap(model, rule=rule)
    change(model, "unfreeze", 2)
    change(model, "freeze", 3)
    with pytest.raises(ValueError, match=f"lm_head/kernel' was frozen.*a new with_{rule}_head"):
        fit(model)


@both_rules
def test_another_models_optimizer_is_refused(rule):
    optimizer = wrap(new_model("named"), built=False, rule=rule).optimizer
    with pytest.raises(ValueError, match=f"with_{rule}_head the model that you compile"):
        optimizer.build(new_model("named").trainable_variables)


@pytest.mark.slow(but="^0.4.0-[13]-unfreeze-sequential|^0.3.0-[03]-freeze-unnamed")
@pytest.mark.parametrize("kind", ["sequential", "named", "unnamed"])
@pytest.mark.parametrize("action", ["freeze", "unfreeze", "lora", "int8"])
@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize("version", ["0.4.0", "0.3.0"])
def test_an_old_file_of_a_changed_model(kind, action, index, version, reload):
    model = new_model(kind)
    layers_of(model)[index].trainable = action != "unfreeze" or index == 3
    change(wrap(model), action, index)
    expected = None if index == 3 and action != "unfreeze" else [3]
    model = reload(model, version)
    assert heads_of(model) == expected
    assert heads_of(reload(model)) == expected


@pytest.mark.parametrize("scaled", [False, True])
def test_an_old_file_whose_head_lost_its_name_to_another_layer(scaled, reload):
    keras.backend.clear_session(free_memory=False)
    model = wrap(new_model("subclassed"), scaled=scaled)
    keras.backend.clear_session(free_memory=False)
    Dense(1)  # It moves the numbers by one, so that the twin is given the head's name.
    loaded = reload(model, "0.4.0")
    assert layers_of(loaded)[2].name == layers_of(model)[3].name
    assert heads_of(loaded) == [3] and state_of(loaded) == state_of(model)


@pytest.mark.parametrize("kind", ["named", "unnamed"])
def test_an_old_file_in_which_a_twin_took_the_heads_place(kind, reload):
    model = new_model(kind)
    change(model, "freeze", 2)
    wrap(model)
    change(model, "unfreeze", 2)
    change(model, "freeze", 3)
    keras.backend.clear_session(free_memory=False)  # As in a new process.
    loaded = reload(model, "0.4.0")
    assert heads_of(loaded) is None and is_fresh(loaded)


@keras.saving.register_keras_serializable("tests")
class Plain(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.parts = [Embedding(V, D), Dense(D), Dense(V)]

    def call(self, tokens):
        table, mlp, head = self.parts
        return head(mlp(table(tokens)))


@pytest.mark.parametrize("version", ["0.4.0", "0.3.0"])
@pytest.mark.parametrize("frozen", [False, True])
def test_an_old_file_of_a_renumbered_model(version, frozen, reload):
    model = Plain()
    model(TOKENS)
    layers_of(model)[1].trainable = not frozen  # The file does not hold this.
    loaded = reload(wrap(model, heads=(2,)), version)
    assert heads_of(loaded) == [2]
    assert is_fresh(loaded) if frozen else state_of(loaded) == state_of(model)


@pytest.mark.slow
def test_an_old_file_of_a_renumbered_model_resumes_exactly(reload):
    model = wrap(new_model("subclassed"), body=keras.optimizers.Nadam(LR, use_ema=True))
    loaded = reload(model, "0.4.0")
    assert state_of(loaded) == state_of(model)
    assert all(fit(loaded)) and all(fit(model))
    assert all(map(np.array_equal, loaded.get_weights(), model.get_weights()))
