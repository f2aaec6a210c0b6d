"""The finished head optimizers.

Each runs its stages in one kernel rather than as an `optax.chain`, so that a half-precision update
is rounded once and a sharded one is dealt out once.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hilbert_head import _options, _state
from hilbert_head._leaf import Head, Kernel, Layout, compute_dtype, like
from hilbert_head._transforms import NS_STEPS, Transformation
from hilbert_head.geometry import diameter, rows
from hilbert_head.geometry.newton_schulz import newton_schulz
from hilbert_head.geometry.rownorm import step as rownorm_step
from hilbert_head.geometry.separation import separate
from hilbert_head.geometry.share import Share

# Chosen by the training study in docs/results.md, as were the defaults of `hilbert`.
RMS_BETA, RMS_CLIP = 0.999, 3.0


def _hilbert_step(
    momentum: Array,
    rms: Array,
    share: Share,
    *,
    rate: Array,
    count: Array,
    max_shift: ArrayLike,
    center: bool,
    dtype: DTypeLike,
    eps: float,
) -> tuple[Array, Array]:
    flat = rows.is_flat(momentum, share, eps)
    x = newton_schulz(momentum, share, NS_STEPS, by_rows=True)
    share = dataclasses.replace(share, transposed=False)
    x, rms = rows.clip_by_row_rms(x, rms, count, RMS_BETA, RMS_CLIP)
    # Equal rows say nothing to softmax, and separation would turn them into a full step of noise.
    if center:
        rate *= ~flat
    x = separate(x, share, max_shift, seed=0, count=count, exact=False, eps=0)
    return diameter.fit(x, share, -rate, dtype, center=center), rms


def _average(head: Head, old: Array, beta: ArrayLike) -> Array:
    dtype = jnp.promote_types(compute_dtype(head.leaf.value), old.dtype)
    beta = jnp.asarray(beta, dtype)
    return beta * old.astype(dtype) + (1 - beta) * head.leaf.value.astype(dtype)


def _roundoff(head: Head, old: Array) -> float:
    return max(head.eps, float(jnp.finfo(old.dtype).eps))


def _decayed(heads: list[Head], steps: list[Array], params: Any, rate: Any, decay: Any) -> Any:
    if params is None:
        if not isinstance(decay, jax.core.Tracer) and decay != 0:
            raise ValueError(
                "weight_decay needs the parameters: call update(grads, state, params)."
            )
        return steps
    if isinstance(decay, int | float) and decay == 0:
        return steps

    def add(head: Head, step: Array, param: Array) -> Array:
        shrink = rate * decay * param.astype(compute_dtype(step))
        if head.vocab_size is not None:
            token = jnp.arange(step.shape[head.axis]).reshape(head.row_shape)
            shrink = jnp.where(token < head.vocab_size, shrink, 0)
        return (step - shrink).astype(step.dtype)

    return map(add, heads, steps, jax.tree.leaves(params))


def _check_shared(learning_rate: Any, beta: Any, weight_decay: Any) -> None:
    _options.rate(learning_rate)
    _options.number("beta", beta, below=1)
    _options.number("weight_decay", weight_decay)


def _rate_at(learning_rate: optax.ScalarOrSchedule, count: Array) -> Any:
    return jnp.asarray(learning_rate(count) if callable(learning_rate) else learning_rate)


def hilbert(
    learning_rate: optax.ScalarOrSchedule,
    *,
    beta: ArrayLike = 0.9,
    max_shift: ArrayLike = 0.1,
    weight_decay: ArrayLike = 0.0,
    center: bool = True,
    mu_dtype: DTypeLike | None = None,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """The head optimizer: every step has a row diameter of at most `learning_rate`.

    So a step changes no log-odds by more than `learning_rate` times the hidden state's norm. Its
    stages are momentum, `scale_by_newton_schulz`, `scale_by_row_rms(0.999, 3)`, `separate_rows`,
    `normalize_diameter` and `center_rows`.

    Args:
        learning_rate: The diameter of a step, or a schedule of it.
        beta: The momentum's decay.
        max_shift: The strength of `separate_rows`. 0 turns it off.
        weight_decay: Decoupled decay, times the rate as in AdamW. It lies outside the bound.
        center: False keeps the mean row, and holds each row within half the rate. For a tied table.
        mu_dtype: The momentum's dtype. By default the parameter's, or float32 for float16.

    >>> tx = hh.hilbert(0.01)
    >>> grads = {"kernel": jax.random.normal(jax.random.key(0), (8, 100))}
    >>> step, state = tx.update(grads, tx.init(grads))
    >>> bool(0.007 < hh.diameter(step["kernel"], vocab_axis=1) <= 0.01)
    True
    """
    _check_shared(learning_rate, beta, weight_decay)
    _options.number("max_shift", max_shift)
    _options.flag("center", center)
    mu_dtype = _options.float_dtype("mu_dtype", mu_dtype)
    layout = Layout(vocab_axis, vocab_size, replicated)
    kernel = Kernel(_hilbert_step, outputs=2, whole_rows=True)

    def init(params: Any) -> _state.HilbertState:
        row_rms = _state.zero_row_rms(layout.heads(params))
        return _state.HilbertState(
            _state.zero_count(), _state.zero_momentum(params, mu_dtype), row_rms
        )

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        heads = layout.heads(updates)
        _state.check(state, _state.HilbertState, heads)
        rate, count = _rate_at(learning_rate, state.count), optax.safe_increment(state.count)
        steps, momenta, row_rms = [], [], []
        olds = zip(heads, *map(jax.tree.leaves, (state.momentum, state.row_rms)), strict=False)
        for head, old, rms in olds:
            momentum = _average(head, old, beta)
            step, rms = head.apply(
                kernel,
                momentum,
                rms,
                rate=rate,
                count=count,
                max_shift=max_shift,
                center=center,
                dtype=head.leaf.value.dtype,
                eps=_roundoff(head, old),
            )
            steps.append(step)
            momenta.append(momentum.astype(old.dtype))
            row_rms.append(rms)
        new_state = _state.HilbertState(
            count, like(state.momentum, momenta), tuple(row_rms) or state.row_rms
        )
        return like(updates, _decayed(heads, steps, params, rate, weight_decay)), new_state

    return Transformation(init, update)


def rownorm(
    learning_rate: optax.ScalarOrSchedule,
    *,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """Projected RowNorm (Somasundaram, arXiv 2608.22253; Lau & Su, arXiv 2605.18106).

    The step is `-learning_rate * centre(unit_rows(centre(m)))` for a bias-corrected moving average
    `m`, with `eps` added to each row's length. Its diameter is at most twice the rate, and it keeps
    at least 1/√2 of the best first-order decrease at that diameter.

    >>> tx = hh.rownorm(0.5, vocab_axis=0)
    >>> grad = jnp.array([[3.0, 1.0], [-3.0, 1.0]])
    >>> (tx.update(grad, tx.init(grad))[0].round(3) + 0).tolist()
    [[-0.5, 0.0], [0.5, 0.0]]
    """
    _check_shared(learning_rate, beta, weight_decay)
    _options.number("eps", eps)
    mu_dtype = _options.float_dtype("mu_dtype", mu_dtype)
    layout = Layout(vocab_axis, vocab_size, replicated)

    def init(params: Any) -> _state.RowNormState:
        layout.heads(params)
        return _state.RowNormState(_state.zero_count(), _state.zero_momentum(params, mu_dtype))

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        heads = layout.heads(updates)
        _state.check(state, _state.RowNormState, heads)
        rate, count = _rate_at(learning_rate, state.count), optax.safe_increment(state.count)
        steps, momenta = [], []
        for head, old in zip(heads, jax.tree.leaves(state.momentum), strict=True):
            momentum = _average(head, old, beta)
            # Bias correction would scale the rows and their lengths alike, so it only acts on eps.
            floor = eps * (1 - jnp.asarray(beta, momentum.dtype) ** count)
            options = {"rate": rate, "eps": floor, "roundoff": _roundoff(head, old)}
            steps.append(head.apply(Kernel(rownorm_step), momentum, **options))
            momenta.append(momentum.astype(old.dtype))
        new_state = _state.RowNormState(count, like(state.momentum, momenta))
        return like(updates, _decayed(heads, steps, params, rate, weight_decay)), new_state

    return Transformation(init, update)
