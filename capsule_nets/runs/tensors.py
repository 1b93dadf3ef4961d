"""Files of weights and checkpoints."""

import io
import pickle
import zipfile
from pathlib import Path

import torch

from capsule_transforms.errors import InputError


def weights_of(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.cpu() for name, tensor in network.state_dict().items()}


def tensor_bytes(content: dict) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def load_tensors(path: Path) -> dict:
    try:
        with zipfile.ZipFile(path) as archive:  # Torch writes checksums, but does not compare them.
            if archive.testzip():
                raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError, OSError, LookupError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is missing, damaged or holds more than tensors. Copy it again.") from error


def load_weights(network: torch.nn.Module, weights: dict, source: Path) -> None:
    try:
        network.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        cause = "".join(str(error).splitlines()[1:2]).strip()[:200]
        raise InputError(f"{source} does not fit the network ({cause}) Use the network_def that trained it.") from error
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise InputError(f"{source} holds NaN or infinite weights. Train again.")
