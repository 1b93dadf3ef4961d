"""The peak memory of this process over a training step of the published 3D-UCaps on one 128³ patch, on the CPU."""

import argparse
import resource

import torch

from capsule_nets import CapsuleLoss, UCaps3D
from capsule_nets.hardware import Hardware, reuse_freed_memory
from capsule_nets.nets.reference import AUTHORS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--size", type=int, default=128)
    options = parser.parse_args()
    reuse_freed_memory()
    hardware, network = Hardware.choose("cpu", options.precision), UCaps3D(1, 3, **AUTHORS)
    optimizer, image = torch.optim.Adam(network.parameters()), torch.randn(1, 1, *[options.size] * 3)
    label = (torch.rand(image.shape) < 0.06).long()
    with hardware.autocast():
        loss = CapsuleLoss()(network(image, label), label)
    loss.backward()
    optimizer.step()
    print(f"{hardware}: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB at most.")
