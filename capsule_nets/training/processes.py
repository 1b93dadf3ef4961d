"""The processes that torchrun started. Alone, a process is rank zero.

:func:`on_rank_zero` and :func:`from_each` are collectives: every process must call them, in the same order.
"""

import gc
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import distributed

from capsule_transforms.errors import InputError

LONGEST_WAIT = timedelta(hours=2)  # The others wait while rank zero downloads a data set or draws a report.


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def name_of_attempt(store: distributed.Store, own: int, count: int) -> str:
    """Agree on a name that no earlier attempt used.

    torchrun's store outlives a restart, with the addresses of the dead processes in it, and each node counts restarts
    for itself. So each process posts a fresh token, and believes only the answer to that token.
    """
    token = uuid.uuid4().hex
    if own:
        store.set(f"token of {own}", token)
        name = store.get(f"answer to {token}").decode()
        store.set(f"{own} joined {name}", "")
        return name
    deadline, waiting = time.monotonic() + LONGEST_WAIT.total_seconds(), list(range(1, count))
    while waiting := [other for other in waiting if not store.check([f"{other} joined {token}"])]:
        for other in waiting:
            store.set(f"answer to {store.get(f'token of {other}').decode()}", token)
        if time.monotonic() > deadline:
            raise TimeoutError(f"The processes of rank {waiting} never joined")
        time.sleep(0.05)
    return token


@contextmanager
def joined() -> Iterator[None]:
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1 or distributed.is_initialized():
        yield
        return
    store, own, count = next(distributed.rendezvous("env://", timeout=LONGEST_WAIT))
    store = distributed.PrefixStore(name_of_attempt(store, own, count), store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
    distributed.init_process_group(backend, timeout=LONGEST_WAIT, world_size=count, rank=own, store=store)
    try:
        yield
    finally:
        # A finished engine still holds the group, in a cycle. Gloo's threads would then outlive the interpreter.
        gc.collect()
        distributed.destroy_process_group()


def from_each(function: Callable[[], Any]) -> list:
    """Gather what ``function`` returns in each process. A user's mistake in one is raised in all."""
    if world_size() == 1:
        return [function()]
    try:
        outcome = function(), None
    except (InputError, OSError) as error:
        outcome = None, error  # type: ignore[assignment]
    outcomes: list = [None] * world_size()
    distributed.all_gather_object(outcomes, outcome)
    if errors := [error for _, error in outcomes if error]:
        raise errors[0]
    return [result for result, _ in outcomes]


def on_rank_zero[Result](function: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """Call ``function`` in the first process alone, and give all of them its result."""
    return from_each(lambda: None if rank() else function(*arguments, **options))[0]


@contextmanager
def entered_on_rank_zero[Result](manager: AbstractContextManager[Result]) -> Iterator[Result]:
    with ExitStack() as stack:
        yield on_rank_zero(stack.enter_context, manager)


@contextmanager
def spill_folder(of_rank_zero: Path) -> Iterator[Path]:
    """Give each process a place for the prepared cases that do not fit in memory."""
    with TemporaryDirectory() as own:
        yield Path(own, "prepared") if rank() else of_rank_zero


def shared_out[Result](function: Callable[[Any], Result], items: Sequence) -> Iterator[Result]:
    """Give each item to one process, and all of them the results in order."""
    own = rank()
    for turn in batched(items, world_size(), strict=False):
        yield from from_each(lambda turn=turn: function(turn[own]) if own < len(turn) else None)[: len(turn)]  # type: ignore[misc]
