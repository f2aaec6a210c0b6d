"""The arms' optimizers. Options may be traced, so that one compiled step serves a whole search."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import optax
from jax import Array, lax

import hilbert_head as hh
from benchmarks.harness import optax_muon
from benchmarks.study.soap import scale_by_soap
from hilbert_head._geometry import products
from hilbert_head.cli.train import optimizer
from hilbert_head.cli.train.config import Config

Optimizer = optax.GradientTransformation


def _descend(rate: optax.Schedule, weight_decay: float, *stages: Optimizer) -> Optimizer:
    decay = optax.add_decayed_weights(weight_decay)
    return optax.chain(*stages, decay, optax.scale_by_learning_rate(rate))


def _adamw(rate: optax.Schedule, tied: bool, weight_decay: float, **adam: float) -> Optimizer:
    return _descend(rate, weight_decay, optax.scale_by_adam(**adam))


def _limited(rate: optax.Schedule, tied: bool, limit: float, **adamw: float) -> Optimizer:
    return optax.chain(_adamw(rate, tied, **adamw), hh.limit_diameter(limit))


def _soap(rate: optax.Schedule, tied: bool, weight_decay: float, **adam: float) -> Optimizer:
    return _descend(rate, weight_decay, scale_by_soap(**adam, tied=tied))


def _paced(rate: optax.Schedule, tied: bool, **options: Any) -> Optimizer:
    return hh.paced(rate, center=not tied, **options)


def _one_pass(rate: optax.Schedule, tied: bool) -> Optimizer:
    """`paced`, with the inputs of its tall products rounded as a TPU rounds them."""

    def rounded(a: Array, b: Array) -> Array:
        return products.matmul(lax.reduce_precision(a, 8, 7), lax.reduce_precision(b, 8, 7))

    def update(*args: Any) -> Any:
        # Every product names its own precision. But JAX keys its traces by the default, so with
        # another one, no trace with the other product is reused.
        apart = jax.default_matmul_precision("bfloat16")
        with apart, mock.patch.object(products, "one_pass", rounded):
            return tx.update(*args)

    tx = _paced(rate, tied)
    return Optimizer(tx.init, update)


def _muon(rate: optax.Schedule, tied: bool, beta: float, weight_decay: float) -> Optimizer:
    return _descend(rate, weight_decay, optax_muon(beta=beta))


def _hilbert_without(
    stage: str, rate: optax.Schedule, tied: bool, beta: float, max_shift: float, weight_decay: float
) -> Optimizer:
    stages = {
        "momentum": optax.ema(beta),
        "ns": hh.scale_by_newton_schulz(),
        "rms": hh.scale_by_row_rms(0.999, 3),
        "separation": hh.separate_rows(max_shift),
        "diameter": hh.normalize_diameter(),
        "centring": hh.center_rows(),
    }
    del stages[stage]
    return _descend(rate, weight_decay, *stages.values())


_HEADS: dict[str, Callable[..., Optimizer]] = {
    "adamw": _adamw,
    "limited": _limited,
    "soap": _soap,
    "paced": _paced,
    "stateless": functools.partial(_paced, carry=False),
    "one_pass": _one_pass,
    "hilbert": lambda rate, tied, **options: hh.hilbert(rate, center=not tied, **options),
    "rownorm": lambda rate, tied, **options: hh.rownorm(rate, **options),
    "muon": _muon,
    "without_ns": functools.partial(_hilbert_without, "ns"),
    "without_rms": functools.partial(_hilbert_without, "rms"),
}


def build(head: str, options: dict[str, Any], config: Config) -> Optimizer:
    """The trainer's optimizer, with this head on the trainer's schedule."""
    shape, rest = optimizer.schedule(1.0, config), dict(options)
    peak = rest.pop("rate")
    tx = _HEADS[head](lambda count: peak * shape(count), config.model.tied, **rest)
    return optimizer.build(config, lambda _: tx)
