"""Runs on a CPU the program that the library compiles for a GPU or a TPU.

The library's own branch for the platform runs as it is, with its 16-bit operands and results. What
the hardware would add is emulated here: the meaning of each `Precision`, and optionally the way
that tensor cores truncate their sums.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

ACCELERATORS = ("cuda", "tpu")
# Every product in the library names its precision, so the default changes no result. But JAX keys
# its caches by it, so with a default of their own the emulations share no trace with real runs.
_CACHE_KEYS = {("cuda", False): "tensorfloat32", ("tpu", False): "bfloat16"}
_CACHE_KEYS |= {("cuda", True): "F32_F32_F32", ("tpu", True): "float32"}
_CACHE_KEYS |= {("cpu", False): "highest"}
_matmul, _platform_dependent = jnp.matmul, lax.platform_dependent


def _three_bfloat16_passes(a: Array, b: Array) -> Array:
    a_high, b_high = lax.reduce_precision(a, 8, 7), lax.reduce_precision(b, 8, 7)
    a_low, b_low = lax.reduce_precision(a - a_high, 8, 7), lax.reduce_precision(b - b_high, 8, 7)
    terms = (a_low, b_high), (a_high, b_low), (a_high, b_high)
    return sum(_matmul(x, y, precision="highest") for x, y in terms)


def _truncated_sum(a: Array, b: Array) -> Array:
    """Adds eight products at a time to a float32 total, and rounds towards zero each time.

    That is an A100's behaviour (arXiv 2512.07004) but for the bits that it drops from each product.
    """
    spare = -len(b) % 8
    a = jnp.pad(a.T, ((0, spare), (0, 0))).reshape(-1, 8, len(a))
    b = jnp.pad(b, ((0, spare), (0, 0))).reshape(-1, 8, b.shape[1])

    def add(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        term = _matmul(pair[0].T, pair[1], precision="highest")
        nearest = total + term
        overshot = ((nearest - total) - term) * jnp.sign(nearest) > 0
        return jnp.where(overshot, jnp.nextafter(nearest, jnp.float32(0)), nearest), None

    return lax.scan(add, jnp.zeros((a.shape[2], b.shape[2]), "float32"), (a, b))[0]


@contextlib.contextmanager
def as_on(platform: str, *, truncate: bool = False) -> Iterator[None]:
    """Whatever is traced inside takes the branches of "cuda" or "tpu". "cpu" is full precision.

    On the platform that is named, nothing is emulated, unless `truncate` asks for it.
    """
    if platform == jax.default_backend().replace("gpu", "cuda") and not truncate:
        with _patched(None, _platform_dependent, _matmul):  # This undoes an enclosing call.
            yield
        return

    def chosen_branch(*args: Any, default: Callable, **branches: Callable) -> Any:
        return branches.get(platform, default)(*args)

    def matmul(a: Array, b: Array, *, precision: Any = None, **options: Any) -> Array:
        if precision == lax.Precision.HIGHEST:
            return _matmul(a, b, precision=precision, **options)
        if precision == lax.Precision.HIGH and platform == "tpu":
            return _three_bfloat16_passes(a, b)
        # One pass. A GPU would take float32 operands as TF32, which has float16's precision. The
        # roundings are explicit, because XLA may drop a cast to 16 bits and back.
        narrow = {"cuda": "float16", "tpu": "bfloat16"}[platform]
        result = options.get("preferred_element_type", a.dtype)
        a, b = (_rounded(x, narrow if x.dtype == "float32" else x.dtype) for x in (a, b))
        total = _truncated_sum(a, b) if truncate else _matmul(a, b, precision="highest")
        return _rounded(total, result).astype(result)

    product = _matmul if platform == "cpu" else matmul
    with _patched(_CACHE_KEYS[platform, truncate], chosen_branch, product):
        yield


@contextlib.contextmanager
def _patched(cache_key: str | None, branch: Callable, matmul: Callable) -> Iterator[None]:
    with (
        jax.default_matmul_precision(cache_key),
        mock.patch.object(lax, "platform_dependent", branch),
        mock.patch.object(jnp, "matmul", matmul),
    ):
        yield


def _rounded(x: Array, dtype: Any) -> Array:
    return lax.reduce_precision(x.astype("float32"), 8, jnp.finfo(dtype).nmant)


def emulated(tx: optax.GradientTransformation, platform: str) -> optax.GradientTransformation:
    """`tx`, with the arithmetic that it has on `platform`."""

    def update(*args: Any, **extra: Any) -> Any:
        with as_on(platform):
            return tx.update(*args, **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)
