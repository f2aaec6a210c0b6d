"""The training loop."""

import math
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from etils import epath
from jax import Array
from tqdm.auto import tqdm

import hilbert_head as hh
from hilbert_head.cli.files import InputError, PreemptedError, printable
from hilbert_head.cli.train import data, hosts, mesh, optimizer, run_folder
from hilbert_head.cli.train.config import Config, check_consistent
from hilbert_head.cli.train.data import Corpus, Windows
from hilbert_head.cli.train.run_folder import Record, RunFolder
from hilbert_head.cli.train.step import Program, State


class DivergedError(InputError):
    """The loss is no longer finite."""


class Result(NamedTuple):
    path: epath.Path
    records: list[Record]
    program: Program
    state: State


def read_batch(program: Program, windows: Windows, index: int) -> Array:
    """Batch `index`, of which each host reads only its own devices' sequences."""
    shape, first = program.abstract_batch.shape, index * program.config.batch_size

    def read(where: Any) -> np.ndarray:
        starts = (first + micro * shape[1] for micro in range(shape[0]))
        return np.stack(
            [windows.read(range(start, start + shape[1])[where[1]]) for start in starts]
        )

    return jax.make_array_from_callback(shape, program.abstract_batch.sharding, read)


def _measure(program: Program, windows: Windows, params: Any, head_step: Array) -> Record:
    config = program.config
    count = min(config.eval_batches * config.batch_size, len(windows))
    batches = [read_batch(program, windows, i) for i in range(-(-count // config.batch_size))]
    losses = np.concatenate(
        [np.reshape(jax.device_get(program.losses(params, b)), -1) for b in batches]
    )
    geometry = program.geometry(params, head_step, batches[0])
    val_loss = losses[: count * config.context].mean(dtype=np.float64)
    return {"val_loss": float(val_loss)} | {name: float(x) for name, x in geometry.items()}


def _require_finite(loss: float, step: int, folder: RunFolder) -> None:
    if not math.isfinite(loss):
        kept = f"Step {folder.step} is kept" if folder.step else "No step was saved"
        raise DivergedError(
            f"The loss is {loss} at step {step}. {kept} in {folder.path}. Lower the learning rates."
        )


def _require_memory(program: Program) -> None:
    """Refuses a run whose state, gradient and blocks' inputs alone would not fit a device."""

    def held(tree: Any) -> int:
        leaves = jax.tree.leaves(tree)
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)

    config, state = program.config, program.abstract_state
    tokens = held(program.abstract_batch) // 4 // config.accumulate
    need = held((state, state.params)) + 2 * tokens * config.model.width * (config.model.layers + 8)
    stats = jax.local_devices()[0].memory_stats() or {}
    have = stats.get("bytes_limit") or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if need > have:
        raise InputError(
            f"The run needs over {need / 2**30:,.0f} GiB of memory on a device that has "
            f"{have / 2**30:.0f}. Shrink the model, vocab_size or batch_size, or raise mesh.fsdp "
            "or accumulate."
        )


def _restored(program: Program, folder: RunFolder) -> State:
    """Before version 0.4.0, `paced` was a third group beside the body's two."""
    config = program.config
    if config.head != "paced" or "embedding" not in folder.optimizer_groups():
        return folder.restore(program.abstract_state)
    earlier = Program(config, program.vocab_size, program.mesh, optimizer.head_optimizer)
    params, state = folder.restore(earlier.abstract_state)
    return State(params, hh.adapt_state(state, program.init(config.seed).optimizer))


def _run(
    program: Program, corpus: Corpus, folder: RunFolder, state: State, preempted: Callable[[], bool]
) -> State:
    config, previous = program.config, None
    steps = range(folder.step + 1, config.steps + 1)
    quiet = jax.process_index() > 0
    interval = 0.1 if sys.stderr.isatty() else 10
    with tqdm(
        steps, config.head, config.steps, initial=folder.step, disable=quiet, mininterval=interval
    ) as bar:
        for step in bar:
            state, loss, head_step = program.step(
                state, read_batch(program, corpus.train, step - 1)
            )
            # Reading the loss one step late keeps the device busy.
            if previous is not None:
                _require_finite(float(previous), step - 1, folder)
            previous, last = loss, step == config.steps
            stop, every = preempted(), config.checkpoint_every
            due = last or (every > 0 and step % every == 0)
            # Slurm kills a job 30 seconds after it warns it, which is too soon to validate first.
            # The last step is the exception, since its record is the run's result.
            if stop and every > 0 and not last:
                _require_finite(float(loss + jax.jit(optax.tree.sum)(state.params)), step, folder)
                folder.save(step, state)
            if due or step % config.eval_every == 0:
                measured = _measure(program, corpus.validation, state.params, head_step)
                _require_finite(float(loss) + measured["val_loss"], step, folder)
                tokens = step * config.batch_size * config.context
                folder.add({"step": step, "tokens": tokens, "train_loss": float(loss)} | measured)
                bar.set_postfix(val_loss=f"{measured['val_loss']:.4f}", refresh=False)
            if due and every > 0 and folder.step < step:
                folder.save(step, state)
            if stop:
                kept = "It is saved: go on with --resume" if every else "checkpoint_every is 0"
                raise PreemptedError(f"Told to stop after step {step}. {kept}.")
    return state


def train(
    config: Config,
    *,
    resume: bool = False,
    corpus: Corpus | None = None,
    head: optimizer.HeadFactory | None = None,
) -> Result:
    """Runs `config`. An experiment may bring its own `corpus` or `head`."""
    check_consistent(config)
    hosts.join(config.hosts)
    devices = mesh.build(config)
    path = run_folder.choose(config, resume=resume)
    corpus = corpus or data.load(config, run_folder.own_tokenizer(path))
    program = Program(config, corpus.vocab_size, devices, head)
    _require_memory(program)
    with hosts.preemption() as preempted:
        with RunFolder(path, config, corpus) as folder:
            if jax.process_index() == 0:
                epochs = config.steps * config.batch_size / len(corpus.train)
                size = f"{program.parameter_count:,} parameters, vocabulary {corpus.vocab_size}"
                print(printable(f"{path}: {size}, {epochs:.2f} epochs"), file=sys.stderr)
            state = _restored(program, folder) if folder.step else program.init(config.seed)
            state = _run(program, corpus, folder, state, preempted)
        if preempted():  # During the last validation or save.
            raise PreemptedError(f"Told to stop as {path} finished. Go on with --resume.")
    return Result(path, folder.records, program, state)
