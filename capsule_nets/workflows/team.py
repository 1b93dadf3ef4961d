"""The processes that torchrun started. Only the first reads or writes the run folder. Alone, a process is the first."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch
from torch import distributed

from capsule_transforms.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
LONGEST_WAIT = timedelta(hours=2)  # The others wait while the first downloads a data set or draws a report.
IS_ALONE = ContextVar("is_alone", default=False)


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() and not IS_ALONE.get() else 1


def rank() -> int:
    return distributed.get_rank() if size() > 1 else 0


@contextmanager
def joined() -> Iterator[None]:
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1 or distributed.is_initialized():
        yield
        return
    store, own, count = next(distributed.rendezvous("env://", timeout=LONGEST_WAIT))
    # torchrun's store outlives a restart, with the addresses of the dead processes in it.
    store = distributed.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
    distributed.init_process_group(backend, timeout=LONGEST_WAIT, world_size=count, rank=own, store=store)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def attempt(function: Callable[[], Result]) -> tuple[Result | None, Exception | None]:
    token = IS_ALONE.set(True)
    try:
        return function(), None
    except (InputError, OSError) as error:
        return None, error
    finally:
        IS_ALONE.reset(token)


def from_each(function: Callable[[], Any]) -> list:
    """What ``function`` returns in each process. A user's mistake in one is raised in all."""
    if size() == 1:
        return [function()]
    outcomes: list = [None] * size()
    distributed.all_gather_object(outcomes, attempt(function))
    if errors := [error for _, error in outcomes if error]:
        raise errors[0]
    return [result for result, _ in outcomes]


def once(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """All processes call it, the first runs it, and all get its result."""

    @functools.wraps(function)
    def shared(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        is_first = rank() == 0
        return from_each(lambda: function(*args, **kwargs) if is_first else None)[0]

    return shared


def shared_out(function: Callable[[Any], Result], items: Sequence) -> Iterator[Result]:
    """Each item goes to one process, and all get the results in order."""
    own, count = rank(), size()
    for start in range(0, len(items), count):
        turn = items[start : start + count]
        yield from from_each(lambda turn=turn: function(turn[own]) if own < len(turn) else None)[: len(turn)]  # type: ignore[misc]
