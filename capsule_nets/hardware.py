"""The device and the precision."""

import ctypes
import os
import platform
from dataclasses import dataclass

import torch
from monai.networks.nets import BasicUNet
from torch import distributed, nn

from capsule_nets.ops.convolution import CONVOLUTIONS
from capsule_transforms.errors import InputError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool

    @classmethod
    def choose(cls, device: str | int | torch.device = "auto", precision: str = "auto") -> Hardware:
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cuda" and distributed.is_initialized():
            device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        try:
            chosen = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError) as error:
            raise InputError(f"--device {device} is not available here. Set it to auto or cpu.") from error
        if chosen.type == "cuda" and distributed.is_initialized():
            torch.cuda.set_device(chosen)
        return cls(chosen, precision == "bf16" or (precision == "auto" and has_fast_bf16(chosen)))

    def place(self, network: nn.Module) -> nn.Module:
        """The baseline gets the layout and the convolutions that our networks have. Others might not work so."""
        if type(network) is BasicUNet and self.device.type == "cpu":
            is_3d = isinstance(network.final_conv, nn.Conv3d)
            network.to(memory_format=torch.channels_last_3d if is_3d else torch.channels_last)  # type: ignore[call-overload]
            for conv in (each for each in network.modules() if type(each) in (nn.Conv2d, nn.Conv3d)):
                conv.__class__ = CONVOLUTIONS[2 + is_3d]
        return network.to(self.device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def __str__(self) -> str:
        is_cuda, threads = self.device.type == "cuda", torch.get_num_threads()
        name = (
            torch.cuda.get_device_name(self.device)
            if is_cuda
            else f"{self.device}, {threads} thread{'s' * (threads > 1)}"
        )
        return f"{name}, {'bf16' if self.bf16 else 'fp32'}"


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def reuse_freed_memory() -> None:
    """glibc returns each large tensor to the system, and every step then pays to fault the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**28)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
