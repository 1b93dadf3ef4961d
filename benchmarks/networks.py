"""A training step and inference of each network, on the fused kernel and on the routing definition."""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from unittest.mock import patch

import torch
from monai.bundle import ConfigParser
from monai.networks.nets import BasicUNet
from timing import median_seconds, print_header, print_row
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import capsule_nets
from capsule_nets.hardware import Hardware, reuse_freed_memory
from capsule_nets.nets.reference import AUTHORS
from capsule_nets.ops.convolution import Conv3d
from capsule_nets.ops.routing import reference

REPEATS = 5


def from_config(bundle: str, config: str, channels: int) -> nn.Module:
    path = files("capsule_bundles") / bundle / "configs" / f"{config}.yaml"
    entry = {"network_def": ConfigParser.load_config_file(str(path))["network_def"]}
    shape = {"in_channels": channels, "out_channels": 3, "spatial_dims": 3, "width": 16}
    return ConfigParser(entry | shape).get_parsed_content("network_def")


class PlainLayer(nn.Module):
    """A convolution, batch normalisation and ReLU, between the channels of a capsule layer."""

    def __init__(self, child_types: int, layer: capsule_nets.ConvCapsule) -> None:
        super().__init__()
        conv, self.parents = layer.conv, layer.bias.shape
        inputs, outputs = child_types * conv.in_channels, conv.out_channels
        plain = Conv3d(inputs, outputs, conv.kernel_size, conv.stride, conv.padding, bias=False)
        self.block = nn.Sequential(plain, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True))

    def forward(self, children: torch.Tensor) -> torch.Tensor:
        return self.block(children.flatten(1, 2)).unflatten(1, self.parents)


def plain_ucaps() -> nn.Module:
    network = capsule_nets.UCaps3D(1, 3)
    layers = [network.primary, *network.encoder]
    network.primary, *encoder = map(PlainLayer, [1, *(len(layer.bias) for layer in layers)], layers)
    network.encoder = nn.ModuleList(encoder)
    return network.to(memory_format=torch.channels_last_3d)


def cases(device: torch.device) -> dict[str, tuple[Callable[[], nn.Module], list[tuple[int, ...]]]]:
    is_cuda, patch_pair = device.type == "cuda", (2, 1, 32, 48, 32)
    cubes = [(64, 1, 32, 32, 32), (8, 1, 64, 64, 64), (1, 1, 128, 128, 128)] if is_cuda else [(2, 1, 32, 32, 32)]
    slices = (8, 1, 256, 256) if is_cuda else (8, 1, 64, 64)
    return {
        "published 3D-UCaps": (partial(capsule_nets.UCaps3D, 1, 3, **AUTHORS), cubes),
        "published 3D-SegCaps": (partial(from_config, "segcaps_3d", "paper", 1), cubes[1:2] or cubes),
        "published 2D-SegCaps": (partial(from_config, "segcaps_2d", "paper", 1), [slices]),
        "published EM-SegCaps": (partial(from_config, "segcaps_2d", "em_paper", 1), [(8, 1, 64, 64)]),
        "compact 3D-UCaps": (partial(capsule_nets.UCaps3D, 1, 3), [patch_pair]),
        "compact 3D-UCaps with plain convolutions": (plain_ucaps, [patch_pair]),
        "BasicUNet": (partial(from_config, "unet_3d", "train", 1), [patch_pair]),
    }


def measure(network: nn.Module, shape: tuple[int, ...], hardware: Hardware) -> tuple[float, float, str]:
    """Seconds for a training step with all its losses and for inference; the step's peak memory on a card."""
    device = hardware.device
    image = torch.randn(shape, device=device)
    label = (torch.rand(shape[0], 1, *shape[2:], device=device) < 0.06).long()
    inputs = (image,) if isinstance(network, BasicUNet) else (image, label)
    loss, optimizer = capsule_nets.CapsuleLoss(), torch.optim.Adam(hardware.place(network).parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with hardware.autocast():
            output = network(*inputs)
        loss(output, label).backward()
        optimizer.step()

    def infer() -> None:
        with torch.no_grad(), hardware.autocast():
            network(image)

    if device.type == "cuda":
        step()
        torch.cuda.reset_peak_memory_stats()
    training = median_seconds(step, device, REPEATS, 2)
    memory = f"{torch.cuda.max_memory_allocated() / 1e9:.2f}" if device.type == "cuda" else "-"
    network.eval()
    return training, median_seconds(infer, device, REPEATS, 2), memory


def forward_flops(network: nn.Module, shape: tuple[int, ...]) -> int:
    """Of the convolutions, done directly, and the matrix products; routing's arithmetic is not counted."""
    with FlopCounterMode(display=False) as counter:
        network.to("meta")(torch.empty(shape, device="meta"))
    return counter.get_total_flops()


def peak_rate(hardware: Hardware) -> float:
    size = 8192 if hardware.device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=hardware.device, dtype=torch.bfloat16 if hardware.bf16 else torch.float32)
    return 2 * size**3 / median_seconds(lambda: matrix @ matrix, hardware.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--only", default="", help="networks whose name holds this text")
    parser.add_argument("--routing", nargs="+", default=["kernel"], choices=["kernel", "definition", "compiled"])
    options = parser.parse_args()
    reuse_freed_memory()
    hardware = Hardware.choose(options.device, options.precision)
    peak = peak_rate(hardware)
    print(f"{hardware}. A large matrix product reaches {peak / 1e9:,.0f} GFLOP/s.")
    print_header("Network", "Input", "Routing", "Step ms", "Inference ms", "Step GB", "Inference's share of peak")
    torch._dynamo.config.recompile_limit = 256  # Each layer has a shape of its own.
    compiled = torch.compile(reference.route, dynamic=False)
    routes = {"kernel": capsule_nets.route, "definition": reference.route, "compiled": compiled}
    for name, (make, shapes) in cases(hardware.device).items():
        for shape in shapes if options.only in name else ():
            is_routed = any(isinstance(layer, capsule_nets.ConvCapsule) for layer in make().modules())
            for routing in options.routing if is_routed else ["-"]:
                with patch("capsule_nets.layers.route", routes.get(routing)):
                    training, inference, memory = measure(make(), shape, hardware)
                share = forward_flops(make(), shape) / inference / peak
                size = " x ".join(map(str, (shape[0], *shape[2:])))
                print_row(
                    name, size, routing, f"{1e3 * training:.1f}", f"{1e3 * inference:.1f}", memory, f"{share:.0%}"
                )


if __name__ == "__main__":
    main()
