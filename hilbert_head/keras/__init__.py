"""`lean` or `paced` on the head of a Keras 3 model. It needs the `keras` extra and the JAX backend.

`_stock` reads the user's optimizer, and `_optimizer` trains, saves and loads. `_heads` finds the
heads in a loaded model, and `_old_files` does so for the files of versions 0.3.0 and 0.4.0.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import keras

from hilbert_head._core.options import number
from hilbert_head._model.finding.find import KEEP_PLAIN, find_heads
from hilbert_head._model.routing import lean_adamw, with_head
from hilbert_head._model.routing.partition import LOGGER, vocab_axis_for
from hilbert_head.keras import _stock
from hilbert_head.keras._heads import Peers, position, read
from hilbert_head.keras._optimizer import RULES, PacedHead

__all__ = ["with_lean_head", "with_paced_head"]


def with_lean_head(
    optimizer: keras.optimizers.Optimizer,
    model: keras.Model,
    *,
    head: str | Sequence[str] | None = None,
    learning_rate_factor: float | None = None,
    **options: Any,
) -> keras.optimizers.Optimizer:
    """An optimizer for `model.compile`: `lean` on the head, and `optimizer` on everything else.

    It keeps no V × d state of its own for the head, and never centres an update. All else is as
    `with_paced_head` describes: what the head takes from `optimizer`, `head_state`, and loading.

    Args:
        optimizer: The optimizer that the model would have had, not yet built. It is copied.
        model: The built model.
        head: The path of the head's variable, or several. By default it is searched for.
        learning_rate_factor: The head's learning rate, as a multiple of the one that it had.
        options: Keywords for `hilbert_head.lean`. A `weight_decay` replaces the optimizer's.

    Returns:
        A Keras optimizer. Its `learning_rate` is the body's, and callbacks may set it.

    References:
        - Somasundaram et al., *Toward a First-Principles Update Geometry for the Language-Model
          Head*, arXiv 2608.22253v2.

    Examples:
        >>> model = keras.Sequential(
        ...     [keras.Input((8,)), keras.layers.Embedding(100, 16), keras.layers.Dense(100)]
        ... )
        >>> optimizer = hh.keras.with_lean_head(keras.optimizers.AdamW(1e-3), model)
        >>> model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    """
    return _with_head("lean", optimizer, model, head, learning_rate_factor, options)


def with_paced_head(
    optimizer: keras.optimizers.Optimizer,
    model: keras.Model,
    *,
    head: str | Sequence[str] | None = None,
    learning_rate_factor: float | None = None,
    **options: Any,
) -> keras.optimizers.Optimizer:
    """An optimizer for `model.compile`: `paced` on the head, and `optimizer` on everything else.

    The head takes `optimizer`'s learning rate or schedule, and its weight decay. Under Muon
    they are Adam's, if the head had Adam. Clipping, gradient accumulation, EMA and loss scaling
    cover the whole model, as they did. The head is found and logged as
    `hilbert_head.with_paced_head` does it, and a tied one is not centred. The result's `head_state`
    is what `hilbert_head.read_geometry` reads.

    The head needs a learning rate in Adam's units. Adam, AdamW, Adamax, Nadam, Lion and RMSprop
    without momentum have one. So has Muon, if the head had Adam or `rms_rate` is 0.2. Any other
    optimizer, and a subclass with its own update, raises without a `learning_rate_factor`.

    Import `hilbert_head.keras` before `keras.saving.load_model`, so that Keras knows this class.
    A model that was frozen, unfrozen, quantized or given LoRA loads too. As with a stock optimizer,
    Keras then warns that the optimizer starts afresh, and a head that is not trainable stays put.

    Args:
        optimizer: The optimizer that the model would have had, not yet built. It is copied.
        model: The built model.
        head: The path of the head's variable, or several. By default it is searched for.
        learning_rate_factor: The head's learning rate, as a multiple of the one that it had. With
            `SGD(0.5)`, `1e-3 / 0.5` gives it AdamW's 1e-3. Its weight decay stays as strong.
        options: Keywords for `hilbert_head.paced`. A `weight_decay` among them replaces the
            optimizer's, and is multiplied by the head's own learning rate.

    Returns:
        A Keras optimizer. Its `learning_rate` is the body's, and callbacks may set it.

    References:
        - Somasundaram et al., *Toward a First-Principles Update Geometry for the Language-Model
          Head*, arXiv 2608.22253v2.

    Examples:
        >>> model = keras.Sequential(
        ...     [keras.Input((8,)), keras.layers.Embedding(100, 16), keras.layers.Dense(100)]
        ... )
        >>> optimizer = hh.keras.with_paced_head(keras.optimizers.AdamW(1e-3), model)
        >>> model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    """
    return _with_head("paced", optimizer, model, head, learning_rate_factor, options)


def _with_head(
    rule: str,
    optimizer: keras.optimizers.Optimizer,
    model: keras.Model,
    head: str | Sequence[str] | None,
    learning_rate_factor: float | None,
    options: dict[str, Any],
) -> PacedHead:
    if keras.backend.backend() != "jax":
        raise RuntimeError(
            f"hilbert_head needs Keras's JAX backend, but it is {keras.backend.backend()!r}. Set "
            "KERAS_BACKEND=jax in the environment before Keras is imported."
        )
    _stock.check(optimizer)
    body = _stock.copy_for_the_body(optimizer)
    if not model.weights:
        raise ValueError("The model has no variables yet. Build it first, or call it on a batch.")
    # Frozen variables are read too, so that a frozen head cannot make the model look tied.
    outputs = getattr(model, "_outputs", None) or getattr(model, "outputs", ())
    found = read(model.weights, [x.shape[-1] for x in outputs if x.shape and x.shape[-1]])
    heads = find_heads(found, head, f"with_{rule}_head(..., head={{!r}})")
    variables = [model.weights[found.leaves.index(leaf)] for leaf in heads]
    _check_heads(variables, model)

    learning_rate = optimizer._learning_rate  # The property would give a schedule's present value.
    if isinstance(learning_rate, keras.Variable):
        learning_rate = float(learning_rate.numpy())
    constant = learning_rate if isinstance(learning_rate, float) else None
    factor, decay = _stock.rate_and_decay(optimizer, variables)
    if learning_rate_factor is None:
        _stock.require_adams_units(optimizer, variables, constant and factor * constant, rule)
    else:
        number("learning_rate_factor", learning_rate_factor)
        factor *= float(learning_rate_factor)
    if "weight_decay" not in options:
        _stock.require_stock_decay(optimizer)
        # The rule multiplies the decay by its own learning rate, and Keras by the body's.
        options["weight_decay"] = decay / (factor or 1)
    if rule == "paced":
        options |= with_head.layout_for(heads, found, options)
    else:
        options["vocab_axis"] = vocab_axis_for(heads, found, options.get("vocab_axis"))
    RULES[rule](1.0, **options)  # A bad option should raise now, and not in `fit`.
    if options.get("mu_dtype") is not None:
        options["mu_dtype"] = jnp.dtype(options["mu_dtype"]).name  # A config cannot hold a dtype.

    describe = with_head.describe if rule == "paced" else lean_adamw.describe
    LOGGER.info(describe(heads, found, constant and factor * constant, options))
    shared = {name: getattr(optimizer, name) for name in _stock.SHARED}
    paths, peers = [x.path for x in variables], [Peers.in_model(x, model) for x in variables]
    return PacedHead(
        body, paths, options, factor, learning_rate, rule, peers=peers, model=model, **shared
    )


def _check_heads(heads: list[keras.Variable], model: keras.Model) -> None:
    for head in heads:
        if position(head, model.trainable_weights) is None:
            raise ValueError(
                f"The head {head.path!r} is not among the trainable variables. If it is frozen, as "
                f"it is with LoRA, {KEEP_PLAIN}."
            )
    if len({x.path for x in heads}) < len(heads):
        raise ValueError(f"Several heads are called {heads[0].path!r}. Name their layers apart.")
