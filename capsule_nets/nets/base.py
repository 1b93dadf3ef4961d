"""What the capsule networks share."""

import torch
from torch import Tensor, nn


class Traced(nn.Module):
    def __init__(self, network: torch.jit.ScriptModule) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        return self.network(image)


class CapsuleNetwork(nn.Module):
    spatial_dims: int
    in_channels: int
    class_atoms: int

    @property
    def class_layer(self) -> nn.Module:
        """The layer with a capsule type for each class."""
        return self.get_submodule("decoder")[-1]  # type: ignore[index]

    def __prepare_scriptable__(self) -> nn.Module:
        """``torch.jit.script``, and so MONAI's ``ckpt_export``, get a trace for inference. It holds at any size."""
        if self.training:
            raise RuntimeError("A capsule network is exported for inference only. Call eval() first.")
        example = next(self.parameters()).new_zeros(1, self.in_channels, *[16] * self.spatial_dims)
        return Traced(torch.jit.trace(self, example, check_trace=False))
