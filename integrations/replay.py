"""Records every step of a framework's trainer, and replays it through the stock optimizer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import hilbert_head as hh

# From the gradients, the state and the extra arguments, to the gradients and the extra arguments.
Disturbance = Callable[[Any, Any, dict[str, Any]], tuple[Any, dict[str, Any]]]


class Step(NamedTuple):
    grads: Any
    params: Any
    extra: dict[str, Any]
    updates: Any
    head_state: list[np.ndarray]  # After the step.


class Found(NamedTuple):
    """What the stock optimizer did, which a script compares with what its case is meant to do."""

    decays: bool
    frozen: bool
    skipped: list[int]


def _is_ours(node: Any) -> bool:
    return isinstance(node, hh.LeanState | hh.PacedState)


def _assert_close(ours: Any, theirs: Any, tolerance: float, message: str) -> None:
    error, size = np.linalg.norm(ours - theirs), np.linalg.norm(theirs)
    assert error <= tolerance * size, f"{message}: the error is {error:.3g}, against {size:.3g}."


class Replay:
    """The head is the one leaf whose path has `name` in it. Its `rule` is "lean" or "paced"."""

    def __init__(self, name: str, vocab_axis: int, rule: str, *, tied: bool) -> None:
        self.name, self.vocab_axis, self.rule, self.tied = name, vocab_axis, rule, tied
        self.steps: list[Step] = []

    def _is_head(self, path: Any) -> bool:
        return self.name in jax.tree_util.keystr(path)

    def head(self, tree: Any) -> Any:
        (head,) = (x for path, x in jax.tree.leaves_with_path(tree) if self._is_head(path))
        return head

    def scale_head(self, tree: Any, factor: Any) -> Any:
        return jax.tree.map_with_path(lambda at, x: x * factor if self._is_head(at) else x, tree)

    def around(
        self, tx: optax.GradientTransformation, disturb: Disturbance | None = None
    ) -> optax.GradientTransformation:
        """`tx`, with the same state. `disturb` can make one of its steps a bad one."""

        def update(grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
            if disturb:
                grads, extra = disturb(grads, state, extra)
            updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **extra)
            of_head = jax.tree.leaves([*filter(_is_ours, jax.tree.leaves(state, _is_ours))])
            metrics = {key: extra[key] for key in extra.keys() & {"loss", "grad_norm"}}
            leaves, tree = jax.tree.flatten(Step(grads, params, metrics, updates, of_head))
            jax.debug.callback(
                lambda *leaves: self.steps.append(tree.unflatten(map(np.array, leaves))), *leaves
            )
            return updates, state

        return optax.GradientTransformationExtraArgs(tx.init, update)

    def check(
        self, stock: optax.GradientTransformation, rates: Sequence[float], max_norm: float
    ) -> Found:
        """Asserts that the recipe differs from `stock` in the head's rule and in nothing else.

        The body's updates must be `stock`'s. The head's must be those of the rule, on the clipped
        gradients and at these `rates`, plus the decay that `stock` gives the head. Where `stock`
        skips a step or freezes the head, the head and its state must stay as they were.
        """
        jax.effects_barrier()
        update = jax.jit(optax.with_extra_args_support(stock).update)
        state, theirs, decays = stock.init(self.steps[0].params), [], []
        for grads, params, extra, *_ in self.steps:
            undecayed, _ = update(grads, state, self.scale_head(params, 0), **extra)
            updates, state = update(grads, state, params, **extra)
            theirs.append(updates)
            decays.append(self.head(updates) - self.head(undecayed))
        still = [not any(map(np.any, jax.tree.leaves(x))) for x in theirs]
        found = Found(
            decays=any(map(np.any, decays)),
            frozen=not any(np.any(self.head(x)) for x in theirs),
            skipped=[i for i, rate in enumerate(rates) if rate and still[i]],
        )
        for i, (step, updates) in enumerate(zip(self.steps, theirs, strict=True)):
            pairs = jax.tree.leaves_with_path(step.updates), jax.tree.leaves(updates)
            for (path, ours), wanted in zip(*pairs, strict=True):
                if not self._is_head(path) or found.frozen or i in found.skipped:
                    _assert_close(ours, wanted, 1e-4, f"Step {i}, {jax.tree_util.keystr(path)}")
        for i in found.skipped:
            np.testing.assert_equal(self.steps[i].head_state, self.steps[i - 1].head_state)
        has_state = any(map(np.any, self.steps[-1].head_state))
        assert has_state != found.frozen, "Only a head that trains should have a state."
        taken = [x for i, x in enumerate(zip(self.steps, rates, decays, strict=True))
                 if i not in found.skipped]  # fmt: skip
        self._check_clipping([step.grads for step, _, _ in taken], max_norm)
        if not found.frozen:
            self._check_head(taken, max_norm)
        print(f"RESULT {len(self.steps)} steps are like the stock optimizer's: {found}")
        return found

    def _check_clipping(self, gradients: list[Any], max_norm: float) -> None:
        """A run shows nothing about clipping unless it clips, and the head is part of the norm."""
        norms = [(optax.tree.norm(x), np.linalg.norm(self.head(x))) for x in gradients]
        shares = [of_head / norm for norm, of_head in norms if norm > 0.999 * max_norm]
        assert len(shares) > 2 and max(shares) > 0.1, f"The head's shares of the norm: {shares}"

    def _check_head(self, taken: list[tuple[Step, float, Any]], max_norm: float) -> None:
        options = {"center": False} if self.tied and self.rule == "paced" else {}
        alone = getattr(hh, self.rule)(1.0, vocab_axis=self.vocab_axis, **options)
        state, update = alone.init(self.head(taken[0][0].params)), jax.jit(alone.update)
        for i, (step, rate, decay) in enumerate(taken):
            factor = min(1, max_norm / optax.tree.norm(step.grads))
            unit, state = update(factor * self.head(step.grads), state)
            _assert_close(self.head(step.updates), rate * unit + decay, 1e-3, f"Head, step {i}")
            visible = np.linalg.norm(decay) > 3e-3 * np.linalg.norm(rate * unit)
            assert visible or not np.any(decay), "The decay is too small for this check to see."
