"""The fused routing kernel against the definition, on the published 3D-UCaps' largest layer (16 x 16 x 8 votes)."""

import argparse
from collections.abc import Callable

import torch
from timing import median_seconds, print_header, print_row

from capsule_nets.hardware import Hardware, reuse_freed_memory
from capsule_nets.ops.routing import reference, route


def times(function: Callable, votes: torch.Tensor, agreement: str) -> tuple[float, float]:
    """Forward, and forward plus backward."""
    bias = torch.full(votes.shape[2:4], 0.1, device=votes.device, requires_grad=True)
    votes = votes.detach().requires_grad_()
    grad = torch.randn_like(function(votes, bias, 3, agreement))

    def forward() -> torch.Tensor:
        return function(votes, bias, 3, agreement)

    def both() -> object:
        return torch.autograd.grad(forward(), (votes, bias), grad)

    return median_seconds(forward, votes.device, 9), median_seconds(both, votes.device, 9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--compiled", action="store_true", help="also time the definition under torch.compile")
    parser.add_argument("--reuse-memory", action="store_true", help="tune glibc's allocator, as the bundles do")
    options = parser.parse_args()
    if options.reuse_memory:
        reuse_freed_memory()
    hardware = Hardware.choose(options.device)
    device = hardware.device
    batch = 64 if device.type == "cuda" else 2
    source = torch.randn(batch * 2**23, device=device)
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / median_seconds(lambda: target.copy_(source), device)
    print(f"{hardware}. {batch} x 16³ positions. A copy moves {bandwidth / 1e9:.0f} GB/s, read and written.")
    print_header("Votes", "Agreement", "Routing", "Forward ms", "Of copy rate", "With backward ms", "Kernel's gain")
    baselines = {"definition": reference.route}
    if options.compiled:
        baselines["compiled definition"] = torch.compile(reference.route, dynamic=False)
    for dtype in (torch.float32, torch.bfloat16)[: 1 + hardware.bf16]:
        # Each gets the layout that suits it: channels last for the kernel, positions last for the definition.
        votes = source.to(dtype).view(batch, 16, 16, 16, 16, 16, 8).permute(0, 4, 5, 6, 1, 2, 3)
        for agreement in ("cosine", "dot"):
            results = {"kernel": times(route, votes, agreement)}
            results |= {name: times(function, votes.contiguous(), agreement) for name, function in baselines.items()}
            for name, (forward, both) in results.items():
                share, gain = votes.nbytes / forward / bandwidth, both / results["kernel"][1]
                cells = f"{1e3 * forward:.2f}", f"{share:.0%}", f"{1e3 * both:.2f}", f"{gain:.1f}x"
                print_row(str(dtype).removeprefix("torch."), agreement, name, *cells)


if __name__ == "__main__":
    main()
