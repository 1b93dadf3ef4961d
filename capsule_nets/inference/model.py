"""One trained network with its pipeline."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from monai.transforms import Compose
from torch import Tensor, nn

from capsule_nets.hardware import Hardware
from capsule_nets.inference.windows import WindowInferer
from capsule_nets.runs.components import build
from capsule_nets.runs.plan import Plan
from capsule_nets.runs.stored import Run
from capsule_nets.runs.tensors import load_tensors, load_weights
from capsule_transforms import InputError, RestoreClassesd
from capsule_transforms.io.scans import Scan
from capsule_transforms.preprocessing.restoring import Logits, check_same_box


def steps_of(pipeline: Callable) -> list[Callable]:
    return list(pipeline.transforms) if isinstance(pipeline, Compose) else [pipeline]


def apply(pipeline: Callable, data: dict) -> dict:
    """Apply the steps in turn. Calling a ``Compose`` would bury a message about the scan under its own."""
    for step in steps_of(pipeline):
        data = step(data)
    return data


def prepare(preprocessing: Callable, scan: Scan, allow_unlike: bool = True) -> dict:
    """Pre-process a scan. The result's ``image`` is a plain ``[channels, R, A, S]``."""
    try:
        data = apply(preprocessing, {"image": scan, "allow_unlike": allow_unlike})
        check_same_box(data)
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"preprocessing fails on {scan.path} ({error!r})"
        raise InputError(f"{cause}. It must start with LoadScand, and keep image a MetaTensor.") from error
    return data | {"image": data["image"].as_tensor().float()}


@dataclass
class Model:
    network: nn.Module
    plan: Plan
    preprocessing: Callable
    inferer: Callable
    postprocessing: Callable
    hardware: Hardware

    @classmethod
    def load(cls, path: Path, hardware: Hardware, overrides: Mapping[str, Any] | None = None) -> Model:
        run = Run(path)
        parser = ConfigParser(run.inference | dict(overrides or {}) | {"bundle_root": str(path.absolute())})
        network = build(parser, "network_def")
        load_weights(network, load_tensors(run.weights), run.weights)
        return cls.around(hardware.place(network), run.plan, parser, hardware)

    @classmethod
    def around(cls, network: nn.Module, plan: Plan, parser: ConfigParser, hardware: Hardware) -> Model:
        parts = [build(parser, key) for key in ("preprocessing", "inferer", "postprocessing")]
        return cls(network, plan, parts[0], parts[1], parts[2], hardware)

    @property
    def streams(self) -> bool:
        """Whether the post-processing takes the logits in blocks."""
        return any(isinstance(step, RestoreClassesd) for step in steps_of(self.postprocessing)[:1])

    def forward(self, windows: Tensor) -> Tensor:
        with self.hardware.autocast():
            return self.network(windows)

    def logits(self, image: Tensor) -> Logits:
        self.network.eval()
        if isinstance(self.inferer, WindowInferer):
            blocks = self.inferer.rows(image, self.forward, self.hardware.device)
        else:
            blocks = iter(self.inferer(image[None].to(self.hardware.device), self.forward).float())
        return Logits(blocks, (len(self.plan.labels), *image.shape[1:]))
