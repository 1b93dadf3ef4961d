"""Fused voting and EM routing for the CPU, in Numba. A tile of 16 positions stays in cache, one in each SIMD lane.

The backward pass routes each tile again, and then undoes the iterations from the last to the first.
"""

from collections import namedtuple
from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor
from torch.nn.functional import pad

from capsule_nets.ops.routing.cpu import flat, helper, parallel_workers
from capsule_nets.ops.routing.em import FINAL_SHARPNESS, MASS_FLOOR, VARIANCE_FLOOR
from capsule_nets.ops.routing.lanes import LANES, exp, full, lanes_pointer, log, maximum

ATOMS, VALUES = 16, 17  # A pose; and with it an activation.
# Pointers to lanes. A parent's `fit` is its mean, its variance, and then the three entries below.
Tile = namedtuple("Tile", "children parents iterations votes vote_grads shares share_grads fits")
MASS, SPREAD, LOGIT, FIT = 32, 33, 34, 35


@helper
def carve(memory: Any, children: int, parents: int, iterations: int) -> Tile:
    pairs = children * parents
    votes, vote_grads = lanes_pointer(memory, 0), lanes_pointer(memory, ATOMS * pairs)
    share_grads, shares = lanes_pointer(memory, 2 * ATOMS * pairs), lanes_pointer(memory, (2 * ATOMS + 1) * pairs)
    fits = lanes_pointer(memory, (2 * ATOMS + 1 + iterations) * pairs)
    return Tile(children, parents, iterations, votes, vote_grads, shares, share_grads, fits)


@helper
def log_sigmoid(x: Any) -> Any:
    negative = 0 - maximum(x, 0 - x)
    return 0.5 * (x + negative) - log(1 + exp(negative))


@helper
def maximise(tile: Tile, inputs: Any, betas: Any, step: int, j: int) -> None:
    at, row, fits = (step * tile.parents + j) * FIT, step * tile.children * tile.parents + j, tile.fits
    for k in range(FIT):
        fits[at + k] = full(0)
    for i in range(tile.children):
        fits[at + MASS] += tile.shares[row + i * tile.parents] * inputs[i * VALUES + ATOMS]
    scale = 1 / (fits[at + MASS] + MASS_FLOOR)
    for is_mean in (True, False):
        for i in range(tile.children):
            weight = tile.shares[row + i * tile.parents] * inputs[i * VALUES + ATOMS] * scale
            for k in range(ATOMS):
                vote = tile.votes[(i * tile.parents + j) * ATOMS + k]
                if is_mean:
                    fits[at + k] += weight * vote
                else:
                    fits[at + ATOMS + k] += weight * (vote - fits[at + k]) * (vote - fits[at + k])
    for k in range(at + ATOMS, at + 2 * ATOMS):
        fits[k] += VARIANCE_FLOOR
    for k in range(at + ATOMS, at + 2 * ATOMS, 2):  # Logarithms are slow.
        fits[at + SPREAD] += 0.5 * log(fits[k] * fits[k + 1])
    cost = fits[at + MASS] * (tile.parents / tile.children) * (ATOMS * betas[1, j] + fits[at + SPREAD])
    fits[at + LOGIT] = FINAL_SHARPNESS * (step + 1) / tile.iterations * (betas[0, j] - cost)


@helper
def expect(tile: Tile, step: int) -> None:
    shares, fits, parents = tile.shares, tile.fits, tile.parents
    row, precisions = (step + 1) * tile.children * parents, tile.iterations * parents * FIT
    for j in range(parents):
        at = (step * parents + j) * FIT
        prior = log_sigmoid(fits[at + LOGIT]) - fits[at + SPREAD]
        for k in range(ATOMS):
            fits[precisions + k] = 0.5 / fits[at + ATOMS + k]
        for pair in range(j, tile.children * parents, parents):
            distance = full(0)
            for k in range(ATOMS):
                deviation = tile.votes[pair * ATOMS + k] - fits[at + k]
                distance += deviation * deviation * fits[precisions + k]
            shares[row + pair] = prior - distance
    for first in range(row, row + tile.children * parents, parents):
        peak, total = full(-np.inf), full(0)
        for k in range(first, first + parents):
            peak = maximum(peak, shares[k])
        for k in range(first, first + parents):
            shares[k] = exp(shares[k] - peak)
            total += shares[k]
        for k in range(first, first + parents):
            shares[k] = shares[k] / total


@helper
def route_tile(tile: Tile, inputs: Any, weight: Any, betas: Any) -> None:
    for pair in range(tile.children * tile.parents):
        tile.shares[pair], pose = full(1 / tile.parents), pair // tile.parents * VALUES
        for k in range(ATOMS):
            vote = full(0)
            for inner in range(4):
                vote += weight[pair * ATOMS + k // 4 * 4 + inner] * inputs[pose + 4 * inner + k % 4]
            tile.votes[pair * ATOMS + k] = vote
    for step in range(tile.iterations):
        for j in range(tile.parents):
            maximise(tile, inputs, betas, step, j)
        if step + 1 < tile.iterations:
            expect(tile, step)


@helper
def undo_step(tile: Tile, inputs: Any, betas: Any, grad: Any, input_grads: Any, sums: Any, step: int, j: int) -> None:
    """``share_grads`` comes with the gradients of the E step's logits, and leaves with those of the shares before."""
    fits, parents, pairs = tile.fits, tile.parents, tile.children * tile.parents
    at, own = (step * parents + j) * FIT, tile.iterations * parents * FIT  # `own`: gradients of mean and variance.
    is_last, prior_grad, precisions = step + 1 == tile.iterations, full(0), own + 2 * ATOMS
    for k in range(ATOMS):
        fits[own + k], fits[own + ATOMS + k] = grad[j * VALUES + k] if is_last else full(0), full(0)
        fits[precisions + k] = 1 / fits[at + ATOMS + k]
    for pair in range(j, 0 if is_last else pairs, parents):
        prior_grad += tile.share_grads[pair]
        for k in range(ATOMS):
            scaled = (tile.votes[pair * ATOMS + k] - fits[at + k]) * fits[precisions + k]
            pull = tile.share_grads[pair] * scaled
            tile.vote_grads[pair * ATOMS + k] -= pull
            fits[own + k] += pull
            fits[own + ATOMS + k] += 0.5 * pull * scaled
    logit_grad = grad[j * VALUES + ATOMS] if is_last else prior_grad * exp(log_sigmoid(0 - fits[at + LOGIT]))
    logit_grad *= FINAL_SHARPNESS * (step + 1) / tile.iterations
    cost_grad, scale = logit_grad * (-parents / tile.children), 1 / (fits[at + MASS] + MASS_FLOOR)
    sums[pairs * ATOMS + j] += logit_grad
    sums[pairs * ATOMS + parents + j] += ATOMS * cost_grad * fits[at + MASS]
    mass_grad = cost_grad * (ATOMS * betas[1, j] + fits[at + SPREAD])
    for k in range(ATOMS):
        fits[own + ATOMS + k] += 0.5 * (cost_grad * fits[at + MASS] - prior_grad) * fits[precisions + k]
        fits[own + k] -= 2 * MASS_FLOOR * scale * fits[own + ATOMS + k] * fits[at + k]
        moments = fits[own + k] * fits[at + k] + fits[own + ATOMS + k] * (fits[at + ATOMS + k] - VARIANCE_FLOOR)
        mass_grad -= scale * moments
    for i in range(tile.children):
        pair, activation, weight_grad = i * parents + j, inputs[i * VALUES + ATOMS], full(0)
        weight = tile.shares[step * pairs + pair] * activation * scale
        for k in range(ATOMS):
            vote = tile.votes[pair * ATOMS + k]
            pull = fits[own + ATOMS + k] * (vote - fits[at + k])
            weight_grad += fits[own + k] * vote + pull * (vote - fits[at + k])
            tile.vote_grads[pair * ATOMS + k] += weight * (fits[own + k] + 2 * pull)
        input_grads[i * VALUES + ATOMS] += (weight_grad * scale + mass_grad) * tile.shares[step * pairs + pair]
        tile.share_grads[pair] = (weight_grad * scale + mass_grad) * activation


@helper
def differentiate_tile(
    tile: Tile, inputs: Any, weight: Any, betas: Any, grad: Any, input_grads: Any, sums: Any
) -> None:
    parents, pairs = tile.parents, tile.children * tile.parents
    for k in range(pairs * ATOMS):
        tile.vote_grads[k] = full(0)
    for step in range(tile.iterations - 1, -1, -1):
        for j in range(parents):
            undo_step(tile, inputs, betas, grad, input_grads, sums, step, j)
        for first in range(0, pairs if step else 0, parents):
            mean = full(0)
            for k in range(first, first + parents):
                mean += tile.shares[step * pairs + k] * tile.share_grads[k]
            for k in range(first, first + parents):
                tile.share_grads[k] = tile.shares[step * pairs + k] * (tile.share_grads[k] - mean)
    for pair in range(pairs):
        at, pose = pair * ATOMS, pair // parents * VALUES
        for k in range(ATOMS):
            to_weight, to_pose = full(0), full(0)
            for inner in range(4):
                to_weight += tile.vote_grads[at + k // 4 * 4 + inner] * inputs[pose + k % 4 * 4 + inner]
                to_pose += tile.vote_grads[at + 4 * inner + k % 4] * weight[at + 4 * inner + k // 4]
            sums[at + k] += to_weight
            input_grads[pose + k] += to_pose


@njit(cache=True, nogil=True, error_model="numpy")
def work(
    first: int, end: int, memory: Any, iterations: int, tiles: Any, weight: Any, betas: Any, out: Any, grads: Any
) -> None:
    """Route a range of tiles into ``out``. Given room in ``grads``, read the output's gradient from ``out`` instead,
    write the tiles' gradient, and sum those of the weight and the betas at the start of ``memory``."""
    children, parents = tiles.shape[1] // (VALUES * LANES), betas.shape[1]
    sums = lanes_pointer(memory, 0)
    tile = carve(memory[(len(weight) + betas.size) * LANES :], children, parents, iterations)
    for index in range(first, end):
        inputs, outputs = lanes_pointer(tiles[index], 0), lanes_pointer(out[index], 0)
        route_tile(tile, inputs, weight, betas)
        if len(grads):
            differentiate_tile(tile, inputs, weight, betas, outputs, lanes_pointer(grads[index], 0), sums)
            continue
        for j in range(parents):
            for k in range(VALUES):
                outputs[j * VALUES + k] = tile.fits[
                    ((iterations - 1) * parents + j) * FIT + (k if k < ATOMS else LOGIT)
                ]


@njit(cache=True, nogil=True, parallel=True)
def work_in_parallel(memory: Any, iterations: int, tiles: Any, weight: Any, betas: Any, out: Any, grads: Any) -> None:
    for worker in prange(len(memory)):
        first, end = np.intp(worker) * len(tiles) // len(memory), np.intp(worker + 1) * len(tiles) // len(memory)
        work(first, end, memory[worker], iterations, tiles, weight, betas, out, grads)


def launch(tiles: Tensor, weight: Tensor, betas: Tensor, out: Tensor, grads: Tensor, iterations: int) -> Tensor:
    """Returns the gradients of the weight and the betas, flat."""
    pairs, summed = weight.shape[:2].numel(), weight.numel() + betas.numel()
    size = summed + pairs * (2 * ATOMS + 1 + iterations) + iterations * weight.shape[1] * FIT + 3 * ATOMS
    rows = [each.detach().flatten(1).numpy() for each in (tiles, out, grads)]
    arrays = iterations, rows[0], flat(weight.contiguous()), betas.detach().numpy(), *rows[1:]
    with parallel_workers(len(tiles)) as workers:
        memory = tiles.new_zeros(workers, size * LANES)
        if workers == 1:
            work(0, len(tiles), memory[0].numpy(), *arrays)
        else:
            work_in_parallel(memory.numpy(), *arrays)
    return memory.view(workers, size, LANES)[:, :summed].sum((0, 2))


class FusedEM(torch.autograd.Function):
    """``[tiles, children, 17, lanes]`` to ``[tiles, parents, 17, lanes]``."""

    @staticmethod
    def forward(ctx: Any, tiles: Tensor, weight: Tensor, betas: Tensor, iterations: int) -> Tensor:
        ctx.save_for_backward(tiles, weight, betas)
        ctx.iterations, out = iterations, tiles.new_empty(len(tiles), weight.shape[1], VALUES, LANES)
        launch(tiles, weight, betas, out, tiles.new_empty(0, 1), iterations)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        tiles, weight, betas = ctx.saved_tensors
        grads = torch.zeros_like(tiles)
        sums = launch(tiles, weight, betas, grad.clone(memory_format=torch.contiguous_format), grads, ctx.iterations)
        return grads, sums[: weight.numel()].view_as(weight), sums[weight.numel() :].view_as(betas), None


def vote_and_route(children: Tensor, weight: Tensor, beta_a: Tensor, beta_u: Tensor, iterations: int) -> Tensor:
    """Computes :func:`em.vote_and_route`."""
    batch, _, _, *grid = children.shape
    positions, count = children.flatten(3).float(), children.shape[3:].numel()
    if count % LANES:
        positions = pad(positions, (0, -count % LANES))
    tiles = positions.unflatten(3, (-1, LANES)).movedim(3, 1).contiguous().flatten(0, 1)
    parents = FusedEM.apply(tiles, weight, torch.stack([beta_a, beta_u]), iterations)
    return parents.unflatten(0, (batch, -1)).movedim(1, 3).flatten(3)[..., :count].unflatten(3, grid)
