"""Records what an optimizer does to the head, from inside somebody else's training loop."""

import sysconfig
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import hilbert_head as hh

# Each rule's clip, and the share of its bound that an update should reach in any real run.
_CLIPS, _LEAST_SHARES = {"lean": 8, "paced": 1}, {"lean": 0.1, "paced": 0.5}


def text(length: int) -> np.ndarray:
    """Python's own library, as sequences of bytes."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    ids = np.frombuffer(b"".join(path.read_bytes() for path in files), np.uint8)
    rows = ids[: len(ids) // length * length].reshape(-1, length).astype(np.int32)
    return np.random.default_rng(0).permutation(rows)


class Watch:
    """The diameter of each update of the one leaf whose path has `name` in it.

    The bound excludes weight decay, so the most that decay can add is taken off. `decay` is the
    weight decay times the peak learning rate.
    """

    def __init__(self, name: str, vocab_axis: int, rule: str, decay: float = 0) -> None:
        self.name, self.vocab_axis, self.rule, self.decay = name, vocab_axis, rule, decay
        self.diameters: list[float] = []

    def _diameter(self, tree: Any) -> jax.Array:
        leaves = jax.tree.leaves_with_path(tree)
        (head,) = (x for path, x in leaves if self.name in jax.tree_util.keystr(path))
        return hh.diameter(head, vocab_axis=self.vocab_axis)

    def around(self, tx: optax.GradientTransformation) -> optax.GradientTransformation:
        def update(grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
            updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **extra)
            diameter = self._diameter(updates)
            if self.decay:
                diameter -= self.decay * self._diameter(params)
            jax.debug.callback(lambda x: self.diameters.append(max(float(x), 0)), diameter)
            return updates, state

        return optax.GradientTransformationExtraArgs(tx.init, update)

    def share(self, rate: float, width: int, *, frozen: bool = False) -> float:
        """The largest share of the bound that an update used. It checks that the bound held."""
        jax.effects_barrier()
        share = max(self.diameters) / (2 * _CLIPS[self.rule] * width**0.5 * rate)
        assert share == 0 if frozen else _LEAST_SHARES[self.rule] < share <= 1, share
        return share

    def report(
        self, title: str, losses: list[float], rate: float, width: int, *, frozen: bool = False
    ) -> None:
        """Checks that the loss fell and the bound held."""
        share = self.share(rate, width, frozen=frozen)
        print(
            f"RESULT {title}, {self.rule}, JAX {jax.__version__}: loss {losses[0]:.2f} to "
            f"{losses[-1]:.2f} in {len(losses)} steps, largest update {share:.3f} of the bound"
        )
        assert losses[-1] < losses[0] - 0.3, "The loss did not fall."
