"""Fused routing for the CPU, in Numba.

A tile of 16 positions is routed start to finish in cache, one position in each SIMD lane. Since agreements add up,
the logit of round k is ``scale * vote · target[k]``, where ``target[k]`` sums the targets of the rounds before, and
``scale`` is 1 (dot) or one over the vote's length (cosine). The backward pass routes each tile again.
"""

import threading
from collections import namedtuple
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from capsule_nets.ops.routing.lanes import (
    LANES,
    exp,
    full,
    lane_sum,
    lanes_pointer,
    maximum,
    read_column,
    read_four_columns,
    sqrt,
    write_column,
    write_four_columns,
)
from capsule_nets.ops.routing.reference import EPSILON

# Without reference counts and Python wrappers, calls are free and the first compilation is short.
helper = njit(error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)

ONE_LAUNCH = threading.Lock()  # Without OpenMP, Numba aborts when two threads start parallel work.

Job = namedtuple("Job", "positions children parents atoms position_stride child_stride iterations cosine")
# Pointers to lanes. A capsule's atoms are consecutive, and `pair` counts children times parents.
Tile = namedtuple(
    "Tile",
    [
        "votes",  # [pair, atom]
        "scale",  # [pair]
        "radial",  # [pair]: the part of the gradient that passes through `scale`
        "logits",  # [round, pair]
        "couplings",  # [round, pair]
        "logit_grads",  # [round, pair]
        "totals",  # [round, parent, atom]
        "targets",  # [round, parent, atom]
        "total_grads",  # [round, parent, atom]
        "capsules",  # [parent, atom]: the output, or its gradient, and then the targets' gradient
    ],
)


def tile_size(job: Job) -> int:
    pairs, width = job.children * job.parents, job.parents * job.atoms
    return pairs * (job.atoms + 2) + 3 * job.iterations * (pairs + width) + width


@helper
def carve(memory: Any, job: Job) -> Tile:
    pairs, width = job.children * job.parents, job.parents * job.atoms
    per_pair, per_parent = job.iterations * pairs, job.iterations * width
    scale = pairs * job.atoms
    logits = scale + 2 * pairs
    totals = logits + 3 * per_pair
    return Tile(
        lanes_pointer(memory, 0),
        lanes_pointer(memory, scale),
        lanes_pointer(memory, scale + pairs),
        lanes_pointer(memory, logits),
        lanes_pointer(memory, logits + per_pair),
        lanes_pointer(memory, logits + 2 * per_pair),
        lanes_pointer(memory, totals),
        lanes_pointer(memory, totals + per_parent),
        lanes_pointer(memory, totals + 2 * per_parent),
        lanes_pointer(memory, totals + 3 * per_parent),
    )


@helper
def read(array: Any, start: int, stride: int, count: int, tile: Any, at: int, width: int) -> None:
    for k in range(0, width - 3, 4):
        read_four_columns(array, start + k, stride, count, tile, at + k)
    for k in range(width - width % 4, width):
        read_column(array, start + k, stride, count, tile, at + k)


@helper
def write(array: Any, start: int, stride: int, count: int, tile: Any, at: int, width: int) -> None:
    for k in range(0, width - 3, 4):
        write_four_columns(array, start + k, stride, count, tile, at + k)
    for k in range(width - width % 4, width):
        write_column(array, start + k, stride, count, tile, at + k)


@helper
def dot(a: Any, a_at: int, b: Any, b_at: int, atoms: int) -> Any:
    total = full(0)
    for k in range(atoms):
        total += a[a_at + k] * b[b_at + k]
    return total


@helper
def add_scaled(out: Any, out_at: int, factor: Any, a: Any, a_at: int, atoms: int) -> None:
    for k in range(atoms):
        out[out_at + k] += factor * a[a_at + k]


@helper
def clear(out: Any, count: int) -> None:
    for k in range(count):
        out[k] = full(0)


@helper
def shrink(totals: Any, at: int, atoms: int, to_unit: bool) -> tuple:
    """The factor that squashes or normalises a sum ``s``; one over ``|s|``; the factor's derivative by ``|s|``."""
    squared = dot(totals, at, totals, at, atoms) + EPSILON
    norm = sqrt(squared)
    inverse = 1 / norm
    if to_unit:
        return inverse, inverse, -1 / squared
    rest = 1 / (1 + squared)
    return norm * rest, inverse, rest * (2 * rest - 1)


@helper
def route_tile(tile: Tile, bias: Any, job: Job) -> None:
    """Fill the logits, couplings, totals and targets of every round."""
    parents, atoms = job.parents, job.atoms
    pairs, width = job.children * parents, parents * atoms
    votes, logits, couplings = tile.votes, tile.logits, tile.couplings
    for pair in range(pairs):
        tile.scale[pair] = full(1)
        if job.cosine and job.iterations > 1:
            tile.scale[pair] = 1 / sqrt(dot(votes, pair * atoms, votes, pair * atoms, atoms) + EPSILON)
    for step in range(job.iterations):
        at, row = step * width, step * pairs
        for k in range(width):
            tile.totals[at + k] = full(bias[k])
            tile.targets[at + k] = tile.targets[at - width + k] if step else full(0)
        if step == 0:
            for child in range(job.children):
                add_scaled(tile.totals, 0, full(1 / parents), votes, child * width, width)
            continue
        for before in range(at - width, at, atoms):
            factor = shrink(tile.totals, before, atoms, job.cosine)[0]
            add_scaled(tile.targets, before + width, factor, tile.totals, before, atoms)
        for first in range(0, pairs, parents):
            peak, mass = full(-np.inf), full(0)
            for j in range(parents):
                logit = tile.scale[first + j] * dot(votes, (first + j) * atoms, tile.targets, at + j * atoms, atoms)
                logits[row + first + j] = logit
                peak = maximum(peak, logit)
            for k in range(row + first, row + first + parents):
                couplings[k] = exp(logits[k] - peak)
                mass += couplings[k]
            share = 1 / mass
            for j in range(parents):
                couplings[row + first + j] *= share
                add_scaled(tile.totals, at + j * atoms, couplings[row + first + j], votes, (first + j) * atoms, atoms)


@helper
def squash_tile(tile: Tile, job: Job) -> None:
    width = job.parents * job.atoms
    last = (job.iterations - 1) * width
    clear(tile.capsules, width)
    for at in range(0, width, job.atoms):
        factor = shrink(tile.totals, last + at, job.atoms, np.bool_(False))[0]
        add_scaled(tile.capsules, at, factor, tile.totals, last + at, job.atoms)


@helper
def differentiate_tile(tile: Tile, job: Job) -> None:
    """Turn the output's gradient, in ``tile.capsules``, into the votes' gradient, in place of the votes."""
    parents, atoms, last = job.parents, job.atoms, job.iterations - 1
    pairs, width = job.children * parents, parents * atoms
    votes, grad, total_grads, logit_grads = tile.votes, tile.capsules, tile.total_grads, tile.logit_grads
    clear(tile.radial, pairs)
    clear(total_grads, job.iterations * width)
    for step in range(last, -1, -1):
        at, row = step * width, step * pairs
        for k in range(0, width, atoms):
            factor, inverse, slope = shrink(tile.totals, at + k, atoms, job.cosine and step < last)
            along = dot(grad, k, tile.totals, at + k, atoms) * inverse * slope
            add_scaled(total_grads, at + k, factor, grad, k, atoms)
            add_scaled(total_grads, at + k, along, tile.totals, at + k, atoms)
        if step == last:
            clear(grad, width)
        for first in range(0, pairs if step else 0, parents):
            mean = full(0)
            for j in range(parents):
                logit_grads[row + first + j] = dot(votes, (first + j) * atoms, total_grads, at + j * atoms, atoms)
                mean += tile.couplings[row + first + j] * logit_grads[row + first + j]
            for j in range(parents):
                pair = first + j
                scaled = tile.couplings[row + pair] * (logit_grads[row + pair] - mean) * tile.scale[pair]
                logit_grads[row + pair] = scaled
                add_scaled(grad, j * atoms, scaled, votes, pair * atoms, atoms)
                if job.cosine:
                    tile.radial[pair] -= scaled * tile.logits[row + pair] * tile.scale[pair]
    uniform = full(1 / parents)
    for pair in range(pairs):
        own, at, radial = pair * atoms, pair % parents * atoms, tile.radial[pair]
        for k in range(atoms):
            votes[own + k] = radial * votes[own + k] + uniform * total_grads[at + k]
        for step in range(1, job.iterations):
            add_scaled(votes, own, tile.couplings[step * pairs + pair], total_grads, step * width + at, atoms)
            add_scaled(votes, own, logit_grads[step * pairs + pair], tile.targets, step * width + at, atoms)


@njit(cache=True, nogil=True, error_model="numpy")
def work(
    first: int, end: int, memory: Any, job: Job, votes: Any, bias: Any, capsules: Any, out: Any, sums: Any
) -> None:
    """Route a range of tiles into ``capsules``. Given room in ``out`` and ``sums``, read the output's gradient from
    ``capsules`` instead, and write the votes' gradient and each tile's share of the bias's."""
    tile, width = carve(memory, job), job.parents * job.atoms
    per_item = (job.positions + LANES - 1) // LANES
    for index in range(first, end):
        item, position = index // per_item, index % per_item * LANES
        count = min(LANES, job.positions - position)
        start = item * job.positions * job.children * width + position * job.position_stride
        output = (item * job.positions + position) * width
        for i in range(job.children):
            read(votes, start + i * job.child_stride, job.position_stride, count, tile.votes, i * width, width)
        route_tile(tile, bias, job)
        if len(out) == 0:
            squash_tile(tile, job)
            write(capsules, output, width, count, tile.capsules, np.intp(0), width)
            continue
        read(capsules, output, width, count, tile.capsules, np.intp(0), width)
        differentiate_tile(tile, job)
        for i in range(job.children):
            write(out, start + i * job.child_stride, job.position_stride, count, tile.votes, i * width, width)
        for step in range(1, job.iterations):
            add_scaled(tile.total_grads, np.intp(0), full(1), tile.total_grads, step * width, width)
        for k in range(width):
            sums[index, k] = lane_sum(tile.total_grads[k], count)


@njit(cache=True, nogil=True, parallel=True)
def work_in_parallel(
    tiles: int, memory: Any, sizes: Any, votes: Any, bias: Any, capsules: Any, out: Any, sums: Any
) -> None:
    for worker in prange(len(memory)):
        job = Job(sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6], sizes[7] != 0)
        first, end = np.intp(worker) * tiles // len(memory), np.intp(worker + 1) * tiles // len(memory)
        work(first, end, memory[worker], job, votes, bias, capsules, out, sums)


def flat(tensor: Tensor) -> np.ndarray:
    """The memory of a dense tensor, with bf16 as int16."""
    memory = tensor.detach().as_strided((tensor.numel(),), (1,))
    return (memory.view(torch.int16) if tensor.dtype == torch.bfloat16 else memory).numpy()


@contextmanager
def parallel_workers(tiles: int) -> Iterator[int]:
    """As many as torch has threads."""
    threads = torch.get_num_threads()
    if (workers := min(threads, tiles, numba.config.NUMBA_NUM_THREADS)) == 1:
        yield 1
        return
    with ONE_LAUNCH:
        numba.set_num_threads(workers)
        yield workers
    if torch.get_num_threads() != threads:  # Numba's first launch resets the OpenMP pool that it shares with torch.
        torch.set_num_threads(threads)


def launch(votes: Tensor, bias: Tensor, capsules: Tensor, out: Tensor, iterations: int, cosine: bool) -> Tensor:
    if votes.is_contiguous():  # Then a tile may span the batch, which fills the lanes of a layer with no grid.
        votes = votes.flatten(0, 1)[None]
    batch, positions, children, parents, atoms = votes.shape
    job = Job(positions, children, parents, atoms, votes.stride(1), votes.stride(2), iterations, cosine)
    tiles = batch * -(-positions // LANES)
    sums = bias.new_empty(tiles if out.numel() else 0, parents * atoms)
    arrays = flat(votes), flat(bias), flat(capsules), flat(out), sums.numpy()
    with parallel_workers(tiles) as workers:
        memory = bias.new_empty(workers, tile_size(job) * LANES).numpy()  # Torch aligns to 64 bytes; NumPy does not.
        if workers == 1:
            work(0, tiles, memory[0], job, *arrays)
        else:
            work_in_parallel(tiles, memory, np.array(job), *arrays)
    return sums


def forward(votes: Tensor, bias: Tensor, capsules: Tensor, iterations: int, cosine: bool) -> None:
    launch(votes, bias, capsules, votes.new_empty(0), iterations, cosine)


def backward(votes: Tensor, bias: Tensor, grad: Tensor, iterations: int, cosine: bool) -> tuple[Tensor, Tensor]:
    # NumPy asks Linux for huge pages. Faulting in small ones can take longer than the routing itself.
    memory = torch.from_numpy(np.empty(votes.nbytes, np.uint8)).view(votes.dtype)
    votes_grad = memory.as_strided(votes.shape, votes.stride())
    return votes_grad, launch(votes, bias, grad, votes_grad, iterations, cosine).sum(0).view_as(bias)
