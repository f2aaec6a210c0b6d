"""The checks of correctness: on a head of the user's shape, and on inputs that trouble hardware."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Sharding

import hilbert_head as hh
from hilbert_head.check import reference

_DISTINCT_ROWS, _STEPS = 2048, 10  # Ten steps include some that do not refresh the preconditioner.
_TOKENS = 256  # In a batch.
# The unit roundoff of the 16-bit type in which each platform takes `paced`'s large products.
_ROUNDOFF = {"gpu": 2.0**-11, "tpu": 2.0**-8}


class Finding(NamedTuple):
    """A measured `value`, which must be at most `limit`. NaN fails."""

    subject: str
    measure: str
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        return bool(self.value <= self.limit)


def gradients(height: int, width: int, steps: int) -> list[np.ndarray]:
    """Float32 gradients of a softmax head on Zipf-distributed tokens.

    As in a real model, the hidden states share a large mean, and most tokens are absent from a
    batch. Two rows are opposite and end in a burst, which takes an update to its bound.
    """
    rng = np.random.default_rng(0)
    frequency = 1 / np.arange(1, height + 1)
    frequency /= frequency.sum()
    mean, spread = rng.normal(size=width), np.arange(1, width + 1) ** -0.5
    found = []
    for _ in range(steps):
        hidden = mean + 4 * spread * rng.normal(size=(_TOKENS, width))
        error = frequency * rng.lognormal(0, 1, (_TOKENS, height))
        error[np.arange(_TOKENS), rng.choice(height, _TOKENS, p=frequency)] -= 1
        found.append((error.T @ hidden / _TOKENS).astype(np.float32))
    found[-1][0] = 100 * rng.normal(size=width)
    for grad in found:
        grad[1] = -grad[0]
    return found


@functools.partial(jax.jit, static_argnums=(1, 2))
def repeated(rows: Array, height: int, sharding: Sharding) -> Array:
    """A (d, V) head, as Flax stores it, whose tokens go round the (n, d) `rows`."""
    head = jnp.tile(rows.T, (1, -(-height // len(rows))))[:, :height]
    return jax.lax.with_sharding_constraint(head, sharding)


@jax.jit
def _relative_error(found: Array, wanted: Array) -> Array:
    return jnp.sqrt(jnp.sum((found - wanted) ** 2) / jnp.maximum(jnp.sum(wanted**2), 1e-30))


def on_a_head(
    height: int, width: int, sharding: Sharding, platform: str, dtype: str = "float32"
) -> Iterator[Finding]:
    """Runs each optimizer on bursty gradients. Every update must be finite, right and in bounds."""
    distinct = min(height, _DISTINCT_ROWS)
    grads = [x.astype(dtype).astype(np.float32) for x in gradients(distinct, width, _STEPS)]
    # The update and the V × d state are rounded to the head's type.
    rounding = float(jnp.finfo(dtype).eps)
    copies = np.bincount(np.arange(height) % distinct).astype(np.float64)

    def head(rows: np.ndarray, dtype: str) -> Array:
        return repeated(rows.astype(np.float32), height, sharding).astype(dtype)

    def check(
        name: str,
        tx: optax.GradientTransformation,
        inputs: Sequence[np.ndarray] = grads,
        *,
        bound: float | None = None,
        wanted: Iterable[np.ndarray] | None = None,
        tolerance: float = 1e-3,
    ) -> Iterator[Finding]:
        update_fn, expected = jax.jit(tx.update, donate_argnums=1), iter(wanted or ())
        state, errors, diameters = tx.init({"kernel": head(inputs[0], dtype)}), [], []
        for grad in inputs:
            # The bound holds before a 16-bit head is rounded, so the weights here are float32.
            grads, weights = ({"kernel": head(grad, x)} for x in (dtype, "float32"))
            updates, state = update_fn(grads, state, weights)
            update = updates["kernel"]
            if wanted is not None:
                errors.append(float(_relative_error(update, head(next(expected), "float32"))))
            if bound is not None:
                sample, finite = np.asarray(update[:, :distinct]).T, jnp.isfinite(update).all()
                diameters.append(reference.diameter(sample) / bound if finite else np.nan)
        if errors:
            yield Finding(name, "error against float64", np.max(errors), tolerance + 4 * rounding)
        if diameters:
            yield Finding(name, "diameter / bound", np.max(diameters), 1)

    # The preconditioner enlarges the rounding of the products, and more so at larger widths.
    tolerance = max(_ROUNDOFF.get(platform, 0) * (4 + width**0.5), 1e-3)
    bound, last = 2 * width**0.5, grads[-3:]
    plain, floored = (list(reference.whitened(grads, eps, copies)) for eps in (0, 1))
    variants: list[tuple[str, list, int, dict]] = [
        ("paced", plain, 1, {}),
        ("paced(carry=False)", plain, 8, {"carry": False}),
        ("paced(relative_eps=1)", floored, 1, {"relative_eps": 1}),
    ]
    wanted: Iterable[np.ndarray]
    for name, whitened, clip, options in variants:
        carry = options.get("carry", True)
        rows = reference.limited(whitened, clip, carry, 0.4 * carry)
        wanted = (-(width**0.5) * reference.centre(x, copies) for x in rows)
        tx = hh.paced(1.0, center=True, **options)
        yield from check(name, tx, bound=clip * bound, wanted=wanted, tolerance=tolerance)
    wanted = reference.lean(grads, 1, copies)
    yield from check("lean", hh.lean(1.0), bound=8 * bound, wanted=wanted, tolerance=5e-3)
    # The bound of `rownorm` leaves no room for rounding.
    tx, wanted = (
        hh.rownorm(1.0, center=True),
        reference.rownorm(last, 1, center=True, copies=copies),
    )
    yield from check("rownorm", tx, last, bound=2 * (1 + 1e-5 + rounding), wanted=wanted)
    # With a threshold, rounding would decide whether a row that is close to it moves at all.
    tx, wanted = (
        hh.sinkhorn(1.0, threshold=0),
        reference.sinkhorn(last, 1, threshold=0, copies=copies),
    )
    yield from check("sinkhorn", tx, last, bound=0.18 * bound, wanted=wanted)
    tx, wanted = (
        hh.scale_by_newton_schulz(),
        (reference.newton_schulz(x, 5, copies) for x in grads[:2]),
    )
    yield from check("scale_by_newton_schulz", tx, grads[:2], wanted=wanted, tolerance=0.05)
    yield from check("hilbert", hh.hilbert(1.0), last, bound=1)


def on_hard_inputs() -> Iterator[Finding]:
    """Faults that only an accelerator can show, each on the smallest input that would show it."""
    rng = np.random.default_rng(0)

    # A GPU keeps subnormal numbers, and the RMS of a row that falls silent decays into them.
    grads = np.tile(rng.normal(size=(8, 4)).astype(np.float32), (40, 1, 1))
    grads[:, 3], grads[0, 3, 0] = 0, 1.3e-38
    tx = hh.paced(1.0, vocab_axis=0)
    updates = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]
    yield Finding("A row falls silent", "entries not finite", np.sum(~np.isfinite(updates)), 0)

    # Tensor cores truncate as they sum. The least damping is 1e-5 of the trace.
    x = np.outer(rng.normal(size=2**18), rng.normal(size=16)).astype(np.float32)
    tx = hh.scale_by_running_gram(damping=1e-4, vocab_axis=0)
    state: hh.RunningGramState = jax.jit(tx.update)(x, tx.init(x))[1]
    values = np.linalg.eigvalsh(np.asarray(state.gram[0], np.float64))
    measure = "-(lowest eigenvalue) / trace"
    yield Finding("Gram matrix of 262,144 rows", measure, -values[0] / values.sum(), 1e-5)

    # If the Gram matrix is indefinite all the same, the update must keep its size.
    state = state._replace(gram=(state.gram[0] - 1e-3 * jnp.eye(16, dtype=jnp.float32),))
    gain = np.linalg.norm(np.asarray(jax.jit(tx.update)(x, state)[0])) / np.linalg.norm(x)
    yield Finding("An indefinite Gram matrix", "change of the update's size", abs(gain - 1), 0.5)

    # Some TPUs divide inexactly. A narrow head has the least room for that.
    x = (rng.normal(size=(2**16, 4)) * rng.lognormal(3, 1, (2**16, 1))).astype(np.float32)
    tx = hh.limit_diameter(2.0, vocab_axis=0)
    largest = reference.lengths(np.asarray(jax.jit(tx.update)(x, tx.init(x))[0])).max()
    yield Finding("Clipping 65,536 rows", "largest norm / limit", largest, 1)

    # A compiler may drop a rounding to 16 bits. These steps are about 1/20 of the entries' spacing.
    x, tx = rng.normal(size=(4096, 64)).astype(np.float32), hh.lean(5e-4, vocab_axis=0)

    @jax.jit
    def stepped(head: Array) -> Array:
        update = tx.update(x.astype(head.dtype), tx.init(head), head)[0]
        return jnp.asarray(optax.apply_updates(head, update))

    heads = (jnp.full(x.shape, 1.5, dtype) for dtype in ("float32", "bfloat16"))
    wanted, found = (np.sum((np.asarray(stepped(head), np.float64) - 1.5) * x) for head in heads)
    yield Finding("Small steps of a bfloat16 head", "share lost", abs(1 - found / wanted), 0.1)
