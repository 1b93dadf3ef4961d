"""What the benchmarks share."""

import statistics
import time
from collections.abc import Callable

import torch


def median_seconds(work: Callable[[], object], device: torch.device, repeats: int = 5, warm_ups: int = 2) -> float:
    """On a card, several calls go between two waits, as in a training loop."""
    is_cuda = device.type == "cuda"
    calls, times = (4 if is_cuda else 1), []
    for _ in range(warm_ups + repeats):
        if is_cuda:
            torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            work()
        if is_cuda:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / calls)
    return statistics.median(times[warm_ups:])


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
