"""Fused routing for CUDA, in Triton.

One program routes a few positions, on blocks of ``[parent, position, child, atom]``. Triton spreads threads over
the contiguous axis and then from the first axis on, so in this order each thread holds all children of its atoms,
and sums them without talking to others. Where all children fit in one block, the compiler merges the repeated loads
and the votes stay in registers; otherwise each round reads them again, from cache. As on the CPU, a round's logits
come from the summed targets of the rounds before it, and the backward pass routes again.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from capsule_nets.ops.routing import reference

EPSILON = tl.constexpr(reference.EPSILON)
# Vote elements that a thread holds at once, and warps in a program.
TUNING = {"forward": (128, 1), "backward": (64, 1)}


@triton.jit
def over_atoms(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 3, keep_dims=True)


@triton.jit
def over_children(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 2, keep_dims=True)


@triton.jit
def shrink(total: tl.tensor, TO_UNIT: tl.constexpr) -> tuple:
    """The factor that squashes or normalises a sum ``s``; one over ``|s|``; the factor's derivative by ``|s|``."""
    squared = over_atoms(total * total) + EPSILON
    inverse = tl.rsqrt(squared)
    if TO_UNIT:
        factor, slope = inverse, -inverse * inverse
    else:
        rest = 1 / (1 + squared)
        factor, slope = squared * inverse * rest, rest * (2 * rest - 1)
    return factor, inverse, slope


@triton.jit
def couple(
    votes: tl.tensor, target: tl.tensor, is_parent: tl.tensor, COSINE: tl.constexpr, ROUND: tl.constexpr
) -> tuple:
    """The couplings, the logits and the votes' scale."""
    scale = tl.rsqrt(over_atoms(votes * votes) + EPSILON) if COSINE else 1.0
    logits = over_atoms(votes * target) * scale
    masked = tl.where(is_parent, logits, -float("inf"))
    if not COSINE or ROUND > 40:  # A sum of a few cosines cannot overflow exp.
        masked -= tl.max(masked, 0, keep_dims=True)
    weights = tl.exp(masked)
    return weights * (1 / tl.sum(weights, 0, keep_dims=True)), logits, scale


@triton.jit
def couple_backward(votes: tl.tensor, couplings: tl.tensor, total_grad: tl.tensor) -> tl.tensor:
    grad = over_atoms(votes * total_grad)
    return couplings * (grad - tl.sum(couplings * grad, 0, keep_dims=True))


@triton.jit
def load_votes(pointers: tl.tensor, offset: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers + offset, mask, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "positions"])
def kernel(
    votes_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    capsules_ptr: tl.tensor,
    votes_grad_ptr: tl.tensor,
    bias_grads_ptr: tl.tensor,
    rows: tl.int64,
    positions: tl.int64,
    CHILDREN: tl.constexpr,
    PARENTS: tl.constexpr,
    ATOMS: tl.constexpr,
    CHILD_MAJOR: tl.constexpr,
    ITERATIONS: tl.constexpr,
    COSINE: tl.constexpr,
    BACKWARD: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    CHILD_BLOCK: tl.constexpr,
    PARENT_BLOCK: tl.constexpr,
    ATOM_BLOCK: tl.constexpr,
) -> None:
    """Write the capsules or, with ``BACKWARD``, read their gradient and write those of the votes and the bias."""
    WIDTH: tl.constexpr = PARENTS * ATOMS
    program = tl.program_id(0).to(tl.int64)  # Offsets pass 2³¹.
    row = program * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[None, :, None, None]
    child = tl.arange(0, CHILD_BLOCK)[None, None, :, None]
    parent = tl.arange(0, PARENT_BLOCK)[:, None, None, None]
    atom = tl.arange(0, ATOM_BLOCK)[None, None, None, :]
    column, is_parent = parent * ATOMS + atom, parent < PARENTS
    is_column = is_parent & (atom < ATOMS)
    is_capsule = is_column & (row < rows)
    if CHILD_MAJOR:
        start, child_stride = row + row // positions * positions * (CHILDREN - 1), positions * WIDTH
    else:
        start, child_stride = row * CHILDREN, WIDTH
    offsets = start * WIDTH + child * child_stride + column
    pointers = votes_ptr + offsets
    bias = tl.load(bias_ptr + column, is_column, other=0.0)
    zeros = tl.zeros((PARENT_BLOCK, ROW_BLOCK, 1, ATOM_BLOCK), tl.float32)

    totals, targets, target = (), (), zeros
    for step in tl.static_range(ITERATIONS):
        total = zeros + bias
        for first in range(0, CHILDREN, CHILD_BLOCK):
            votes = load_votes(pointers, first * child_stride, is_capsule & (first + child < CHILDREN))
            if step == 0:
                total += over_children(votes) * (1 / PARENTS)
            else:
                total += over_children(couple(votes, target, is_parent, COSINE, step)[0] * votes)
        totals, targets = totals + (total,), targets + (target,)
        target += total * shrink(total, COSINE)[0]

    if not BACKWARD:
        tl.store(capsules_ptr + row * WIDTH + column, total * shrink(total, False)[0], is_capsule)
    else:
        grad = tl.load(capsules_ptr + row * WIDTH + column, is_capsule, other=0.0).to(tl.float32)
        total_grads, bias_grad = (), zeros
        for step in tl.static_range(ITERATIONS - 1, -1, -1):
            factor, inverse, slope = shrink(totals[step], COSINE and step < ITERATIONS - 1)
            total_grad = factor * grad + over_atoms(grad * totals[step]) * inverse * slope * totals[step]
            total_grads, bias_grad = (total_grad,) + total_grads, bias_grad + total_grad
            if step == ITERATIONS - 1:
                grad = zeros  # From here on, the gradient of the targets.
            if step > 0:
                for first in range(0, CHILDREN, CHILD_BLOCK):
                    votes = load_votes(pointers, first * child_stride, is_capsule & (first + child < CHILDREN))
                    couplings, logits, scale = couple(votes, targets[step], is_parent, COSINE, step)
                    grad += over_children(couple_backward(votes, couplings, total_grad) * scale * votes)
        tl.store(bias_grads_ptr + program * WIDTH + column, tl.sum(bias_grad, 1, keep_dims=True), is_column)
        for first in range(0, CHILDREN, CHILD_BLOCK):
            is_vote = is_capsule & (first + child < CHILDREN)
            votes = load_votes(pointers, first * child_stride, is_vote)
            votes_grad = tl.zeros_like(votes) + total_grads[0] * (1 / PARENTS)
            for step in tl.static_range(1, ITERATIONS):
                couplings, logits, scale = couple(votes, targets[step], is_parent, COSINE, step)
                scaled = couple_backward(votes, couplings, total_grads[step]) * scale
                votes_grad += couplings * total_grads[step] + scaled * targets[step]
                if COSINE:
                    votes_grad -= scaled * logits * scale * votes
            tl.store(votes_grad_ptr + offsets + first * child_stride, votes_grad, is_vote)


@cache
def blocks(children: int, parents: int, atoms: int, itemsize: int, held: int, warps: int) -> dict[str, Any]:
    """Sizes at which each thread loads 16 bytes of a child's votes at a time."""
    child, parent, atom = (triton.next_power_of_2(n) for n in (children, parents, atoms))
    per_thread = min(16 // itemsize, atoms & -atoms)
    threads_per_row = parent * atom // per_thread
    warps = min(max(warps, threads_per_row // 32), 8)
    return {
        "CHILDREN": children,
        "PARENTS": parents,
        "ATOMS": atoms,
        "ROW_BLOCK": max(1, 32 * warps // threads_per_row),
        "CHILD_BLOCK": max(1, min(child, held // max(per_thread, parent * atom // (32 * warps)))),
        "PARENT_BLOCK": parent,
        "ATOM_BLOCK": atom,
        "num_warps": warps,
    }


def launch(votes: Tensor, bias: Tensor, capsules: Tensor, out: Tensor | None, iterations: int, cosine: bool) -> Tensor:
    batch, positions, children, parents, atoms = votes.shape
    sizes = blocks(children, parents, atoms, votes.itemsize, *TUNING["forward" if out is None else "backward"])
    programs = -(-batch * positions // sizes["ROW_BLOCK"])
    sums = bias if out is None else bias.new_empty(programs, parents, atoms)
    options = {"CHILD_MAJOR": not votes.is_contiguous(), "ITERATIONS": iterations, "COSINE": cosine}
    with torch.cuda.device_of(votes):
        pointers = votes, bias, capsules, votes if out is None else out, sums
        kernel[(programs,)](*pointers, batch * positions, positions, BACKWARD=out is not None, **options, **sizes)
    return sums


def forward(votes: Tensor, bias: Tensor, capsules: Tensor, iterations: int, cosine: bool) -> None:
    launch(votes, bias, capsules, None, iterations, cosine)


def backward(votes: Tensor, bias: Tensor, grad: Tensor, iterations: int, cosine: bool) -> tuple[Tensor, Tensor]:
    votes_grad = votes.new_empty_strided(votes.shape, votes.stride())
    return votes_grad, launch(votes, bias, grad, votes_grad, iterations, cosine).sum(0)
