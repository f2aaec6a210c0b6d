"""Checks of options, made when a transformation is built. A traced value's range is not known."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

# Options are multiplied by a few other factors in float32, whose range ends at 1e-38 and 3e38.
_SMALLEST, _LARGEST = 1e-32, 1e32


def _scalar(name: str, value: Any, *, integer: bool) -> float | None:
    """The value as a number, or None if it is traced."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        kinds = [jnp.integer] if integer else [jnp.integer, jnp.floating]
        fits = value.ndim == 0 and any(jnp.issubdtype(value.dtype, kind) for kind in kinds)
    else:
        fits = isinstance(value, numbers.Integral if integer else numbers.Real)
    if not fits or isinstance(value, bool):
        hint = (
            " YAML reads 3e-4 as text: convert it with float()." if isinstance(value, str) else ""
        )
        kind = "an integer" if integer else "a number"
        raise TypeError(f"{name} must be {kind}, but is {value!r}.{'' if integer else hint}")
    if isinstance(value, jax.core.Tracer):
        return None
    # Python's own numbers are compared as they are, since an integer may be too long for a float.
    found = value if isinstance(value, int) else float(value)
    if abs(found) > _LARGEST:
        raise ValueError(f"{name} is too large for float32 arithmetic. Keep it within {_LARGEST}.")
    return float(found)


def number(
    name: str, value: Any, *, low: float = 0, below: float = math.inf, integer: bool = False
) -> None:
    found = _scalar(name, value, integer=integer)
    # Just below 1, a decay would be rounded to 1 itself.
    if found is not None and not (low <= found < below and (integer or np.float32(found) < below)):
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be at least {low} and {limit}, but is {value}.")


def positive(name: str, value: Any) -> None:
    found = _scalar(name, value, integer=False)
    if found is not None and not found >= _SMALLEST:
        raise ValueError(f"{name} must be positive, and at least {_SMALLEST}, but is {value}.")


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")


def optional_flag(name: str, value: Any) -> bool | None:
    if value is None:
        return None
    flag(name, value)
    return bool(value)


def schedule(name: str, value: optax.ScalarOrSchedule) -> None:
    if not callable(value):
        number(name, value)


def optional_number(name: str, value: Any) -> Any:
    """None stands for 0. As a default, `optax.inject_hyperparams` leaves it out of its state."""
    if value is None:
        return 0
    number(name, value)
    return value


def axis(value: Any) -> int | None:
    """`vocab_axis` as 0, 1 or None."""
    if value is None:
        return None
    found = _scalar("vocab_axis", value, integer=True)
    if found is None:
        raise TypeError(
            "vocab_axis cannot be traced. With optax.inject_hyperparams, pass "
            "static_args='vocab_axis'; with jax.jit, static_argnames='vocab_axis'."
        )
    if not -2 <= found < 2:
        raise ValueError(
            f"vocab_axis must be 0 for a (vocabulary, hidden) matrix or 1 for a (hidden, "
            f"vocabulary) one, but is {value}."
        )
    return int(found) % 2


def float_dtype(name: str, value: Any) -> np.dtype | None:
    if value is None:
        return None
    if isinstance(value, jax.Array):
        raise TypeError(
            f"{name} must be a dtype, but is an array. optax.inject_hyperparams calls a dtype as a "
            f"schedule: give it by name, as {name}='bfloat16'."
        )
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype.name not in ("bfloat16", "float32", "float64"):
        raise TypeError(
            f"{name} must be bfloat16, float32 or float64 (rare tokens' gradients underflow "
            f"float16), but is {value!r}."
        )
    return jax.dtypes.canonicalize_dtype(dtype)
