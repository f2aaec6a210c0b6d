"""`adapt_state`, which carries a job's state to a new head optimizer, vocabulary or layout.

Arrays are matched by their paths, so that either state may have any framework's boxes, or be the
plain dictionaries of a checkpoint.
"""

import math
import re
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from hilbert_head._core import options, sharding
from hilbert_head._core.leaves import named_leaves, with_leaves
from hilbert_head._core.numerics import unit_scale
from hilbert_head._model.moving.matching import group_of, sources
from hilbert_head._state import LeanState, PacedState

Arrays = dict[str, Any]  # By path.

_ROW_RMS = re.compile(r"(.*/)?row_rms/\d+")
_MOMENT = re.compile(r"(?P<state>(.*?/)??)(?P<name>mu|nu)(/.*)?")
_HYPERPARAMETER = re.compile(r"(.*/)?hyperparams/.*")
_RATE = re.compile(r"learning_rate|(\b|_)lr(\b|_)|step_size|scale|factor|multiplier")
_COUNT = re.compile(r"(.*/)?count")
# These may be absent from either state, since they follow `carry` and `monitor`.
_OPTIONAL = re.compile(r"(.*/)?(debt|cut_share|largest_debt|diameter_bound)(/.*)?")


def adapt_state(
    old_state: optax.OptState, new_state: optax.OptState, *, b2: float | None = None
) -> optax.OptState:
    """`new_state`, filled in from that of a running job. Neither argument is changed.

    **From AdamW.** The body keeps its moments. `lean` or `paced` keeps the step count, and so its
    place in the schedule, and takes each row's RMS from AdamW's second moment. Any other
    optimizer's is refused. Where nothing shows which one wrote it, `nu` is assumed to be Adam's: a
    running mean of squares, before the bias correction. That is so for plain dictionaries, for
    Yogi, and for Adamax if no entry of the head's gradient is small.

    **From `paced` to `lean`.** The count and each row's RMS are kept. The residual and the d × d
    matrices are dropped, and `lean` makes its own estimates in its first steps.

    **From another layout**, as when clipping, a guard or freezing has moved out of `body` and
    around `with_paced_head`. Restore the checkpoint without a target, and pass that. Where such a
    stage keeps something for each parameter, the head's part is that of `new_state`.

    **To a grown vocabulary**, with the new tokens last. Old rows keep their state. The RMS of a new
    row of the head starts at the RMS over all old rows, or at the norm of its first gradient if
    that is larger. Adam's second moments, as of the input embedding, start at the old rows' mean.

    One call can do several of these. It can also turn `carry` or `monitor` on or off, and turning
    `carry` off drops the residual.

    An injected learning rate keeps its stored value, since the job may have lowered it. That is any
    hyperparameter with `learning_rate`, `lr`, `step_size`, `scale`, `factor` or `multiplier` in its
    name. The other hyperparameters are those of `new_state`.

    Args:
        old_state: The job's state, as its optimizer had it or as plain dictionaries.
        new_state: What the new optimizer's `init` gives for the new parameters. The result has its
            structure, types and sharding.
        b2: The β2 of the old AdamW, which its state does not record. Only that switch needs it.

    Returns:
        The state to go on with. It shares no memory with either argument.

    Raises:
        ValueError: If the two states do not fit, or a stored array would be lost. The message has
            its path and shape.

    Examples:
        >>> params = {"embed": {"embedding": jnp.eye(9, 4)}, "lm_head": {"kernel": jnp.eye(4, 9)}}
        >>> adamw = optax.adamw(0.01)
        >>> _, old_state = adamw.update(params, adamw.init(params), params)
        >>> tx = hh.with_paced_head(adamw, 0.01, weight_decay=1e-4)
        >>> state = hh.adapt_state(old_state, tx.init(params), b2=0.999)
        >>> int(state.inner_states["head"].inner_state.count)
        1
    """
    new, old = _arrays(new_state), _arrays(old_state)
    places = sources(new, old)
    used = set(places.values())
    left = {x: old[x] for x in old if x not in used and not _HYPERPARAMETER.fullmatch(x)}
    found = {path: old[source] for path, source in places.items()}
    found |= {x: new[x] for x in new if _HYPERPARAMETER.fullmatch(x) and not _is_rate(x)}
    found |= _new_rates(new, old, places)
    if any(group_of(path) is None and group_of(x) == "body" for path, x in places.items()):
        # A stage has moved out of the body, where it had nothing for the head.
        found = {path: x for path, x in new.items() if group_of(path) is None} | found
    for path in (x for x in places if _ROW_RMS.fullmatch(x)):
        squares = [_beside(places[path], name) for name in ("gram", "preconditioner")]
        if _beside(path, "basis") in new and squares[0] in left:  # From `paced` to `lean`.
            found, left = _of_head(path, new) | found, {x: left[x] for x in left.keys() - squares}
    if fresh := [path for path in new if path not in found and _ROW_RMS.fullmatch(path)]:
        _check_adam(old_state, new_state)
        converted, left = _from_adam(fresh, new, old, left, b2)
        # A schedule may be counted in another place now, as when it is no longer injected.
        steps = next(x for path, x in converted.items() if _COUNT.fullmatch(path))
        found = {path: steps for path in new if _COUNT.fullmatch(path)} | found | converted
    _check_fit(new, found, left)
    return with_leaves(new_state, (_filled(path, found.get(path, x), x) for path, x in new.items()))


def _arrays(state: optax.OptState) -> Arrays:
    """In a checkpoint, a Flax box has become a dictionary with the key "value"."""
    return {re.sub(r"(/(raw_)?value)+$", "", x.path): x.value for x in named_leaves(state)}


def _beside(row_rms: str, field: str) -> str:
    """The path of another field of the head whose row RMS has this path."""
    return f"{field}/".join(row_rms.rsplit("row_rms/", 1))


def _of_head(row_rms: str, state: Arrays) -> Arrays:
    """Every array of that head but those that are shaped like the parameters."""
    paths = (_beside(row_rms, field) for field in PacedState._fields + LeanState._fields)
    return {path: state[path] for path in paths if path in state}


def _is_rate(path: str) -> bool:
    return bool(_HYPERPARAMETER.fullmatch(path) and _RATE.search(path.split("hyperparams/")[-1]))


def _new_rates(new: Arrays, old: Arrays, places: dict[str, str]) -> Arrays:
    """The injected rates that the old state lacks. None may be an old one under another name."""
    added = {path: x for path, x in new.items() if _is_rate(path) and path not in places}
    for path in filter(_is_rate, old.keys() - places.values() if added else ()):
        if not any(np.isclose(old[path], x, atol=0) for x in added.values()):
            raise ValueError(
                f"The old state has {path} = {old[path]}, which the job may have lowered. The new "
                f"one has {', '.join(added)} instead. Give the new one that name or that value."
            )
    return added


def _check_adam(*states: optax.OptState) -> None:
    """The new state's classes count too, since its body has the optimizer that the head had."""

    def has_moment(node: Any) -> bool:
        return "nu" in getattr(node, "_fields", ())

    old, new = ([x for x in jax.tree.leaves(y, has_moment) if has_moment(x)] for y in states)
    kinds = {type(x) for x in old or new}
    if kinds and optax.ScaleByAdamState not in kinds:
        _fail(f"The second moment is a {kinds.pop().__name__}'s, and not Adam's.")


def _check_not_adamax(path: str, mu: Array, nu: Array) -> None:
    """Adamax has Adam's state class, but keeps in `nu` the gradient's size and not its square."""
    # Adamax's momentum is a fair share of `nu`, and never more. Adam's is a fair share of √nu, so
    # it exceeds `nu` where that is small. Where `nu` is large, the two can look alike.
    share = jnp.abs(mu) / jnp.maximum(nu, jnp.finfo(nu.dtype).tiny)
    if share.max() <= 1.01 and jnp.where(nu < 0.01, share, 0).max() > 0.05:
        _fail(f"{path} holds the largest gradients, as Adamax keeps them, and not their squares.")


def _fail(problem: str) -> NoReturn:
    raise ValueError(
        f"{problem} adapt_state needs the same model and the same optimizer for its body. Only the "
        "head may have changed, from AdamW or from paced to lean, and only the vocabulary may "
        "have grown."
    )


def _from_adam(
    paths: list[str], new: Arrays, old: Arrays, left: Arrays, b2: float | None
) -> tuple[Arrays, Arrays]:
    """The heads' state, whose row RMS are at `paths`, and what is still `left` of the old state.

    The heads are the parameters whose moments the new state has no place for.
    """
    moments = [match for match in map(_MOMENT.fullmatch, left) if match]
    seconds = [match for match in moments if match["name"] == "nu"]
    if len(seconds) != len(paths):
        names = [f"{match[0]} {np.shape(old[match[0]])}" for match in seconds[:6]]
        _fail(
            f"The new state has {len(paths)} heads, of row RMS {[new[x].shape for x in paths]}, "
            f"but the old one has {len(seconds)} second moments of Adam to spare: {names}."
        )
    if b2 is None:
        raise ValueError("Pass the old AdamW's b2, which is 0.999 unless you set it.")
    options.number("b2", b2, below=1)
    found: Arrays = {}
    for path, second in zip(paths, seconds, strict=True):
        state, rest = second["state"], second[0][second.end("name") :]
        if f"{state}count" not in old or f"{state}mu{rest}" not in old:
            _fail(f"The old {second[0]} has no first moment and count beside it, as Adam's has.")
        nu, count = jnp.asarray(old[second[0]]), old[f"{state}count"]
        _check_not_adamax(second[0], jnp.asarray(old[f"{state}mu{rest}"]), nu)
        square, columns = _beside(path, "preconditioner"), _beside(path, "columns")
        if not (width := len(new[square] if square in new else new.get(columns, ()))):
            _fail(f"The new state has {path}, but is not lean's or paced's.")
        hidden_axis = 1 if new[path].shape[1] == 1 else 0
        shape = tuple(width if i == hidden_axis else n for i, n in enumerate(new[path].shape))
        if nu.ndim != 2 or nu.shape[hidden_axis] != width or nu.size > math.prod(shape):
            _fail(f"The old {second[0]} has shape {nu.shape}, but the new head has {shape}.")
        correction = 1 - b2 ** max(int(count), 1)
        mean_square = nu.astype(new[path].dtype).sum(hidden_axis, keepdims=True) / correction
        found |= _of_head(path, new) | {path: jnp.sqrt(mean_square)}
        found[f"{path.rpartition('row_rms/')[0]}count"] = count
        if square in new:  # This serves until the next refresh, which is at most eight steps away.
            found[square] = np.eye(width, dtype=np.float32)
    spent = {match[0] for match in moments}
    return found, {
        path: value
        for path, value in left.items()
        if path not in spent and not _COUNT.fullmatch(path)
    }


def _check_fit(new: Arrays, found: Arrays, left: Arrays) -> None:
    carries = any(_OPTIONAL.fullmatch(path) and np.ndim(x) for path, x in new.items())
    for path, value in left.items():
        if not _OPTIONAL.fullmatch(path) or (carries and np.ndim(value)):
            _fail(f"The old state has {path} {np.shape(value)}, but the new one has no such array.")
    for path in (x for x in new if x not in found and not _OPTIONAL.fullmatch(x)):
        _fail(f"The new state has {path} {np.shape(new[path])}, but the old one has no such array.")
    shapes = {path: (np.shape(value), np.shape(new[path])) for path, value in found.items()}
    # The row RMS show how many tokens were added. Without one, any single axis may have grown.
    added = {math.prod(b) - math.prod(a) for x, (a, b) in shapes.items() if _ROW_RMS.fullmatch(x)}
    for path, (before, after) in shapes.items():
        changes = [b - a for a, b in zip(before, after, strict=False) if a != b]
        grew = len(changes) == 1 and changes[0] > 0 and (not added or changes[0] in added)
        if len(before) != len(after) or (changes and not grew):
            _fail(f"{path} has shape {before} in the old state, but {after} in the new one.")


def _filled(path: str, old: Any, new: Array) -> Array:
    """A copy of `old`, with the shape, type and sharding of `new`."""
    old, new = jnp.array(old, dtype=jnp.result_type(new)), jnp.asarray(new)
    moment = _MOMENT.fullmatch(path)
    if _ROW_RMS.fullmatch(path):
        old = sharding.resized(_grown_rms, old, new)
    elif old.shape != new.shape:
        old = sharding.resized(
            _grown_mean if moment and moment["name"] == "nu" else _grown, old, new
        )
    if new.committed:
        return jax.device_put(old, new.sharding)
    # An array that `init` left on the default device must stay free to move to the parameters'.
    return jnp.asarray(jax.device_get(old)) if old.committed else old


def _grown(old: Array, new: Array) -> Array:
    return lax.dynamic_update_slice(new, old, (0,) * new.ndim)


def _grown_mean(old: Array, new: Array) -> Array:
    axis = next(i for i in range(new.ndim) if old.shape[i] != new.shape[i])
    return _grown(old, jnp.broadcast_to(old.mean(axis, keepdims=True), new.shape))


def _grown_rms(old: Array, new: Array) -> Array:
    """A row of zero is new too: it was padding. The minus sign tells the rule that a row is new.

    Starting at the RMS over all rows leaves the floor of `relative_eps` where it was.
    """
    rms, scale = _grown(old, jnp.zeros_like(new)), unit_scale(jnp.abs(old).max())
    squares = (rms * scale) ** 2
    typical = jnp.sqrt(squares.sum() / jnp.maximum((rms != 0).sum(), 1)) / scale
    return jnp.where(rms == 0, -typical, rms)
