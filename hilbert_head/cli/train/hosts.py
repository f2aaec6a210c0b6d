"""Starting on several hosts, and agreeing among them."""

import contextlib
import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from hilbert_head.cli.files import InputError
from hilbert_head.cli.train.config import Hosts

_STEPS_TAKEN = itertools.count()  # JAX's hosts agree on one number, which must never go back.


def slurm_devices() -> list[int] | None:
    """All of a task's GPUs if it has its node to itself, and otherwise one."""
    tasks, nodes = map(os.environ.get, ("SLURM_NTASKS", "SLURM_STEP_NUM_NODES"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not (tasks and nodes and visible) or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    count = len(visible.split(","))
    return list(range(count)) if tasks == nodes else [int(os.environ["SLURM_LOCALID"]) % count]


def join(hosts: Hosts) -> None:
    if jax.distributed.is_initialized():
        return
    if hosts.coordinator:
        place = hosts.coordinator, hosts.count, hosts.index, slurm_devices()
        jax.distributed.initialize(*place, cluster_detection_method="deactivate")
    elif hosts.detect:
        try:
            jax.distributed.initialize(local_device_ids=slurm_devices())
        except ValueError as error:
            raise InputError(
                f"Found no cluster ({error}). Give hosts.coordinator, hosts.count and hosts.index."
            ) from error


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for all hosts at its end. If one of them failed inside, they all stop."""
    failed = True
    try:
        yield
        failed = False
    finally:
        if jax.process_count() > 1:
            failures = multihost_utils.process_allgather(np.array(failed))
            if failures.any() and not failed:
                raise InputError(f"Process {failures.argmax()} has stopped. Its log says why.")


@contextlib.contextmanager
def preemption() -> Iterator[Callable[[], bool]]:
    """A function to call after every step. After SIGTERM it is true, at one step for all hosts."""
    if jax.distributed.is_initialized():  # JAX then listens for the signal itself.
        yield lambda: multihost_utils.reached_preemption_sync_point(next(_STEPS_TAKEN))
    elif threading.current_thread() is not threading.main_thread():
        yield lambda: False
    else:
        told = threading.Event()
        before = signal.signal(signal.SIGTERM, lambda *_: told.set())
        try:
            yield told.is_set
        finally:
            signal.signal(signal.SIGTERM, before)
