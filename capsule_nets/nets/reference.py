"""Checkpoints of the 3D-UCaps authors' code (github.com/VinAIResearch/3D-UCaps)."""

import pickle
import re
from os import PathLike
from typing import Any

import torch

from capsule_nets.nets.ucaps import UCaps3D

AUTHORS: dict[str, Any] = {
    "stem_channels": (16, 32, 64),
    "stem_kernel": 5,
    "stem_dilations": (1, 2, 2),
    "primary": (16, 4),
    "primary_kernel": 3,
    "encoder": ((16, 8), (16, 8), (8, 16), (8, 16), (8, 32)),
    "class_atoms": 64,
    "up_channels": (256, 128, 64),
    "decoder_channels": (128, 64),
    "shared": False,
    "vote_bias": True,
    "agreement": "cosine",
    "norm": "instance",
    "act": "prelu",
    "stem_act": "tanh",
    "bounded_reconstruction": True,
}

RENAMES: dict[str, Any] = {
    r"feature_extractor\.conv(\d)": lambda match: f"stem.{int(match[1]) - 1}",
    r"decoder_conv\.5": "head",
    r"decoder_conv\.(\d)\.deconv": lambda match: f"ups.{int(match[1]) // 2}",
    r"decoder_conv\.(\d)": lambda match: f"decoder.{int(match[1]) // 2}",
    r"\.conv\.weight": ".0.weight",
    r"\.adn\.A": ".2",
    r"primary_caps": "primary",
    r"encoder_conv_caps": "encoder",
    r"depthwise_conv4d\.conv3d": "conv",
    r"biases": "bias",
    r"reconstruct_branch": "reconstruct.layers",
}


def load_reference_checkpoint(path: str | PathLike) -> UCaps3D:
    """The network of a torch file whose ``state_dict`` has the authors' names, in eval mode.

    Channels, classes and kernel sharing are read from the weights. No code in the file is run. The authors feed
    their network LPI volumes scaled to [0, 1].
    """
    try:
        # Lightning files name a few classes beside the weights. Each is read as an inert stand-in.
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)  # type: ignore[arg-type]
    except ValueError:  # The format before torch 1.6 cannot be listed.
        named = []
    try:
        with torch.serialization.safe_globals([(type("Ignored", (Ignored,), {}), name) for name in named]):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} holds more than weights. Save its state_dict alone, and load that.") from error
    weights = {}
    for name, tensor in checkpoint.get("state_dict", checkpoint).items():
        if name.startswith("classification_loss"):  # Class weights of their losses.
            continue
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        is_matrix = tensor.ndim == 5 and (name.startswith("reconstruct") or name.endswith("bias"))
        weights[name] = tensor[:, :, 0, 0, 0] if is_matrix else tensor
    try:
        shared = len(weights["encoder.0.conv.weight"]) == weights["encoder.0.bias"].numel()
        network = UCaps3D(
            weights["stem.0.0.weight"].shape[1], len(weights["head.bias"]), **AUTHORS | {"shared": shared}
        )
        network.load_state_dict(weights)
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"{path} is not a checkpoint of the authors' 3D-UCaps: {error}") from error
    return network.eval()


class Ignored:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass
