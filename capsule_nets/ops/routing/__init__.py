"""One routing op for every layer: a fused kernel where there is one, else the definition."""

import logging
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from capsule_nets.ops.routing import em, reference
from capsule_nets.ops.routing.reference import Agreement, length, squash

__all__ = ["Agreement", "length", "route", "squash"]

logger = logging.getLogger(__name__)
KERNEL_DTYPES = {"cpu": (torch.float32, torch.bfloat16), "cuda": (torch.float32, torch.bfloat16, torch.float16)}
OLDEST_CARD = (8, 0)  # Ampere.


@cache
def has_triton_kernel(device: torch.device) -> bool:
    """Try the kernel once on each card. Triton needs a recent one, and a C compiler when it is first used."""
    try:
        if torch.cuda.get_device_capability(device) < OLDEST_CARD:
            raise RuntimeError("Triton supports cards from Ampere on")
        votes = torch.ones(1, 1, 2, 2, 4, device=device)
        run_kernel(votes, votes[0, 0, 0], 1, False)
    except Exception as error:  # A missing compiler, header or driver each raises a kind of its own.
        cause = "".join(str(error).strip().splitlines()[:1])
        logger.warning("Routing on %s uses the definition, which is slower than the Triton kernel: %s", device, cause)
        return False
    return True


def has_kernel(votes: Tensor) -> bool:
    fits = votes.dtype in KERNEL_DTYPES.get(votes.device.type, ()) and votes.numel() > 0
    return fits and (votes.is_cpu or torch.compiler.is_compiling() or has_triton_kernel(votes.device))


def is_exporting() -> bool:
    """An exported graph must hold at other sizes, and without this package."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


def route(votes: Tensor, bias: Tensor, iterations: int = 3, agreement: Agreement = "dot") -> Tensor:
    """Route ``[B, children, parents, atoms, *grid]`` votes to ``[B, parents, atoms, *grid]`` capsules.

    Computes :func:`reference.route`, but keeps only the votes for the backward pass. It is fastest when the
    parents and atoms are innermost in memory, as a channels-last convolution leaves them.
    """
    if iterations < 1 or agreement not in ("dot", "cosine"):
        raise ValueError(f"Routing needs iterations >= 1 and agreement dot or cosine, not {iterations}, {agreement}.")
    if is_exporting():
        return reference.route(votes, bias, iterations, agreement)
    if votes.ndim < 4 or bias.shape != votes.shape[2:4]:
        raise ValueError(f"Votes [B, children, parents, atoms, ...] {votes.shape} do not fit the bias {bias.shape}.")
    if not has_kernel(votes):
        return reference.route(votes, bias, iterations, agreement)
    by_position = votes.unsqueeze(-1).flatten(4).movedim(4, 1)
    capsules = fused_route(by_position, bias.float(), iterations, agreement == "cosine")
    return capsules.movedim(1, 3).reshape(votes.shape[:1] + votes.shape[2:])


def route_matrices(children: Tensor, weight: Tensor, beta_a: Tensor, beta_u: Tensor, iterations: int) -> Tensor:
    """Computes :func:`em.vote_and_route`, in a fused kernel on the CPU."""
    fits = children.is_cpu and weight.dtype == torch.float32 and children.numel() > 0 and iterations > 0
    is_fused = fits and not is_exporting() and not torch.compiler.is_compiling()
    module = import_module(f"{__name__}.em_cpu") if is_fused else em
    return module.vote_and_route(children, weight, beta_a, beta_u, iterations)


def kernel_for(votes: Tensor) -> ModuleType:
    """Imported on first use, so that importing the package loads neither Numba nor Triton."""
    return import_module(f"{__name__}.{votes.device.type}")


def packed(votes: Tensor) -> Tensor:
    """Votes ``[B, positions, children, parents, atoms]`` in one of the two layouts that the kernels read."""
    return votes if votes.transpose(1, 2).is_contiguous() else votes.contiguous()


def operator(name: str, function: Callable) -> Any:
    """Like ``torch.library.custom_op``, whose first call spends a second on importing the compiler."""
    torch.library.define(f"capsule_nets::{name}", torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(f"capsule_nets::{name}", "default", function)
    return getattr(torch.ops.capsule_nets, name).default


def run_kernel(votes: Tensor, bias: Tensor, iterations: int, cosine: bool) -> Tensor:
    """``[B, positions, children, parents, atoms]`` to ``[B, positions, parents, atoms]``."""
    capsules = empty_capsules(votes)
    kernel_for(votes).forward(packed(votes), bias.contiguous(), capsules, iterations, cosine)
    return capsules


def run_kernel_backward(
    votes: Tensor, bias: Tensor, grad: Tensor, iterations: int, cosine: bool
) -> tuple[Tensor, Tensor]:
    return kernel_for(votes).backward(packed(votes), bias.contiguous(), grad.contiguous(), iterations, cosine)


def empty_capsules(votes: Tensor, *_: Any) -> Tensor:
    return votes.new_empty(votes.shape[:2] + votes.shape[3:])


def empty_gradients(votes: Tensor, bias: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    votes = packed(votes)
    return votes.new_empty_strided(votes.shape, votes.stride()), bias.new_empty(bias.shape)


def keep_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def refuse_second_derivative(*_: Any) -> None:
    raise RuntimeError("The routing kernels have no second derivative. Use ops.routing.reference.route.")


def gradients(ctx: Any, grad: Tensor) -> tuple:
    return *fused_route_backward(*ctx.saved_tensors, grad, *ctx.options), None, None


fused_route, fused_route_backward = operator("route", run_kernel), operator("route_backward", run_kernel_backward)
torch.library.register_fake(fused_route, empty_capsules)
torch.library.register_fake(fused_route_backward, empty_gradients)
torch.library.register_autograd(fused_route, gradients, setup_context=keep_inputs)
torch.library.register_autograd(fused_route_backward, refuse_second_derivative)
