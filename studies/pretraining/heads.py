"""The arms' optimizers. Options may be traced, so that one compiled step serves a whole search."""

import functools
from collections.abc import Callable
from typing import Any

import optax

import hilbert_head as hh
from benchmarks.harness import readme_chain
from hilbert_head.check.timing import optax_muon
from hilbert_head.cli.train import optimizer
from hilbert_head.cli.train.config import Config
from studies.pretraining.soap import scale_by_soap
from tests import emulation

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
    """As `with_paced_head` builds it."""
    return hh.paced(rate, center=False if tied else None, **options)


def _chain(rate: optax.Schedule, tied: bool, width: int) -> Optimizer:
    return readme_chain(lambda count: 1.5 * width**0.5 * rate(count))


def _emulated(platform: str, rate: optax.Schedule, tied: bool) -> Optimizer:
    """`paced`, with the 16-bit products that it has on an accelerator."""
    return emulation.emulated(_paced(rate, tied), platform)


def _muon(rate: optax.Schedule, tied: bool, beta: float, weight_decay: float) -> Optimizer:
    return _descend(rate, weight_decay, optax_muon(beta=beta))


RIVALS = {"adamw", "soap", "muon"}  # A change to our rules leaves their records valid.
_HEADS: dict[str, Callable[..., Optimizer]] = {
    "adamw": _adamw,
    "limited": _limited,
    "soap": _soap,
    "lean": lambda rate, tied: hh.lean(rate),
    "paced": _paced,
    "stateless": functools.partial(_paced, carry=False),
    "as_on_gpu": functools.partial(_emulated, "cuda"),
    "as_on_tpu": functools.partial(_emulated, "tpu"),
    "hilbert": lambda rate, tied, **options: hh.hilbert(rate, **options),
    "chain": _chain,
    "rownorm": lambda rate, tied, **options: hh.rownorm(rate, **options),
    "sinkhorn": lambda rate, tied: hh.sinkhorn(rate),
    "muon": _muon,
}


def build(head: str, options: dict[str, Any], config: Config) -> Optimizer:
    """The trainer's optimizer, with this head on the trainer's schedule."""
    shape, rest = optimizer.schedule(1.0, config), dict(options)
    peak = rest.pop("rate")
    rest |= {"width": config.model.width} if head == "chain" else {}
    tx = _HEADS[head](lambda count: peak * shape(count), config.model.tied, **rest)
    return optimizer.build(config, lambda _: tx)
