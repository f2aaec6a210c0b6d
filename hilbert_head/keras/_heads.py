"""Finds the heads again in a loaded model.

Keras shows a loaded optimizer only the variables that are trainable, and not the model. Neither
a position nor a path identifies the head among those. Freezing, quantizing and LoRA move the
positions. A path can gain or lose its first levels, and a subclassed model numbers its unnamed
layers afresh. What always lasts is a variable's shape, its own name, and the variables' order.
"""

import dataclasses
import re
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import keras

from hilbert_head._core.leaves import Leaf
from hilbert_head._model.finding.find import Model, read_model

Variables = Sequence[keras.Variable]


def read(variables: Variables, output_sizes: Sequence[int] = ()) -> Model:
    leaves = [Leaf(x.path, jax.ShapeDtypeStruct(x.shape, x.dtype)) for x in variables]
    return read_model(leaves, output_sizes=output_sizes)


def position(variable: keras.Variable, variables: Variables) -> int | None:
    return next((i for i, x in enumerate(variables) if x is variable), None)


def tail(path: str, levels: int = 2, numbered: bool = False) -> list[str]:
    """The last levels of a path, by default without the numbers that Keras appends to names."""
    return [x if numbered else re.sub(r"_\d+$", "", x) for x in path.split("/")[-levels:]]


def _alike(variables: Variables, path: str, shape: Sequence[int]) -> list[keras.Variable]:
    return [x for x in variables if x.shape == tuple(shape) and tail(x.path, 1) == tail(path, 1)]


def _with_saved_names(layer: keras.Layer) -> list[keras.Variable]:
    """The variables whose layers a saved model lists by name."""
    if type(layer).__name__ in ("Functional", "Sequential"):
        return [x for child in layer.layers for x in _with_saved_names(child)]
    return [] if layer._layers else layer.weights


class Ambiguous(Exception):
    """The variables do not show which of them is the head, if any is."""


@dataclasses.dataclass
class Peers:
    """A head, and every variable of its model that has the same shape and the same own name."""

    shape: list[int]
    paths: list[str]
    index: int  # Which of them is the head.
    numbered: bool  # Whether the numbers in their layers' names outlast loading.
    trainable: list[bool]  # As they were when the model was saved.
    variables: dict[int, keras.Variable] = dataclasses.field(default_factory=dict)
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)  # By index, as saved.

    @classmethod
    def of(cls, head: keras.Variable, variables: Variables, numbered: bool) -> "Peers":
        peers = _alike(variables, head.path, head.shape)
        paths, index = [x.path for x in peers], [id(x) for x in peers].index(id(head))
        trainable = [x.trainable for x in peers]
        return cls(list(head.shape), paths, index, numbered, trainable, dict(enumerate(peers)))

    @classmethod
    def in_model(cls, head: keras.Variable, model: keras.Model) -> "Peers":
        named = set(map(id, _with_saved_names(model)))
        numbered = all(id(x) in named for x in _alike(model.weights, head.path, head.shape))
        return cls.of(head, model.weights, numbered)

    def get_config(self) -> dict[str, Any]:
        config, trainable = dict(vars(self)), list(self.trainable)
        for i, variable in config.pop("variables").items():
            trainable[i] = variable.trainable
        # A subclassed model does not save which of its layers were frozen, so it may come back with
        # the other of two twins frozen. Only their values can show that.
        in_doubt = not self.numbered and not all(trainable)
        return config | {"trainable": trainable, "checksums": self._checksums() if in_doubt else {}}

    def _checksums(self) -> dict[str, int]:
        return {str(i): zlib.crc32(x.numpy().tobytes()) for i, x in self.variables.items()}

    def were_mistaken(self) -> bool:
        """Once the model's weights have loaded: whether `find` took one peer for another."""
        saved, self.checksums = self.checksums, {}
        found = self._checksums() if saved else {}
        return any(x != saved.get(i) and x in saved.values() for i, x in found.items())

    def find(self, variables: Variables) -> keras.Variable | None:
        """The head among a loaded model's trainable variables, or None if it is not trainable."""
        self.variables = self._match(_alike(variables, self.paths[self.index], self.shape))
        return self.variables.get(self.index)

    def _match(self, found: Variables) -> dict[int, keras.Variable]:
        if len(found) == len(self.paths) and self.trainable[self.index]:
            return dict(enumerate(found))
        names = [tail(path, numbered=self.numbered) for path in self.paths]
        seen = [tail(x.path, numbered=self.numbered) for x in found]
        namesakes = [x for x, name in zip(found, seen, strict=True) if name == names[self.index]]
        if not namesakes:
            # A layer whose config leaves out its name comes back with another.
            if self.trainable[self.index] and any(name not in names for name in seen):
                raise Ambiguous
            return {}
        # A subclassed model does not save which of its layers were frozen. Other models do.
        all_of_them = [i for i, name in enumerate(names) if name == names[self.index]]
        for expected in (all_of_them, [i for i in all_of_them if self.trainable[i]]):
            if len(expected) == len(namesakes):
                return dict(zip(expected, namesakes, strict=True))
        raise Ambiguous
