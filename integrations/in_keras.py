"""KERAS_BACKEND=jax python -m integrations.in_keras

KerasHub's Gemma, which is tied, and its Llama and Mistral, which are not. Each is small and random,
and trains under `paced` and under `lean` on a 2 × 2 mesh in mixed precision, with a schedule,
clipping and accumulation. It is then resumed from its saved weights. It needs
`pip install keras-hub==0.32.0 keras==3.15.1 .`.
"""

import tempfile
from typing import Any

import jax
import keras
import keras_hub
import numpy as np

import hilbert_head as hh
from integrations.recipes import code
from integrations.watch import Watch, text

LR, WIDTH, STEPS = 0.01, 64, 40


def _model(name: str, rule: str) -> keras.Model:
    size = {"vocabulary_size": 256, "num_layers": 2, "hidden_dim": WIDTH, "intermediate_dim": 128}
    size |= {"num_query_heads": 4, "num_key_value_heads": 2}
    size |= {"head_dim": 16} if name == "Gemma" else {}
    backbone = getattr(keras_hub.models, f"{name}Backbone")(**size)
    model = getattr(keras_hub.models, f"{name}CausalLM")(backbone=backbone, preprocessor=None)
    names = {"hh": hh, "keras": keras, "Any": Any}
    exec(code("Keras", "lean").replace("with_lean_head", f"with_{rule}_head"), names)
    names["compile_model"](model, keras.optimizers.schedules.CosineDecay(LR, 2 * STEPS, 0.1))
    return model


def _fit(model: keras.Model, *callbacks: keras.callbacks.Callback) -> None:
    rows = text(33)[: 8 * STEPS]
    inputs = {"token_ids": rows[:, :-1], "padding_mask": np.ones_like(rows[:, :-1])}
    model.fit(inputs, rows[:, 1:], batch_size=8, shuffle=False, verbose=0, callbacks=[*callbacks])


class _Recorder(keras.callbacks.Callback):
    def __init__(self, watch: Watch) -> None:
        self.watch, self.losses = watch, list[float]()

    def _head(self) -> np.ndarray:
        (head,) = (x for x in self.model.weights if x.path.endswith(self.watch.name))
        return head.numpy()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.before = self._head()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        update = self._head() - self.before
        self.watch.diameters.append(float(hh.diameter(update, vocab_axis=self.watch.vocab_axis)))
        self.losses.append(logs["loss"])  # The mean so far.


def main(name: str, rule: str) -> None:
    watch = Watch(*("/embeddings", 0) if name == "Gemma" else ("reverse_embeddings", 1), rule)
    model, recorder = _model(name, rule), _Recorder(watch)
    _fit(model, recorder)
    losses = np.diff(np.multiply(recorder.losses, range(1, STEPS + 1)), prepend=0).tolist()
    title = f"KerasHub {keras_hub.__version__}, {name}"
    watch.report(title, losses, LR, WIDTH)
    if rule == "paced":
        (debt,) = model.optimizer.head_state.debt.values()
        assert debt.addressable_shards[0].data.size == debt.size // 4

    resumed = _model(name, rule)
    resumed.optimizer.build(resumed.trainable_weights)
    with tempfile.TemporaryDirectory() as folder:
        model.save_weights(f"{folder}/model.weights.h5")
        resumed.load_weights(f"{folder}/model.weights.h5")
    for job in (model, resumed):
        _fit(job)
    assert all(map(np.array_equal, model.get_weights(), resumed.get_weights()))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    keras.config.set_dtype_policy("mixed_bfloat16")
    mesh = keras.distribution.DeviceMesh((2, 2), ("batch", "model"), jax.devices())
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["token_embedding/embeddings"] = ("model", "batch")
    layouts["token_embedding/reverse_embeddings"] = ("batch", "model")
    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        for name in ("Gemma", "Llama", "Mistral"):
            for rule in ("paced", "lean"):
                main(name, rule)
