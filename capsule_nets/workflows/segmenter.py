"""A trained model, or several, applied to a scan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from capsule_nets.workflows.config import Settings, build, parser_for
from capsule_nets.workflows.hardware import Hardware
from capsule_nets.workflows.inferer import WindowInferer
from capsule_nets.workflows.run_folder import load_tensors, load_weights, read_record
from capsule_transforms.errors import InputError
from capsule_transforms.files import read_json
from capsule_transforms.inputs import Case
from capsule_transforms.plan import Plan
from capsule_transforms.preprocess import finish_mask, prepare_image, resample_rows, to_own_axes
from capsule_transforms.scans import Scan
from capsule_transforms.survey import read_image


def stored_settings(run: Path) -> Settings:
    """The inference config of a run folder."""
    read_record(run)
    if not (run / "models/model.pt").is_file() or not (run / "configs/plan.json").is_file():
        raise InputError(f"{run.absolute()} holds no trained model. Set --bundle_root to a finished run's folder.")
    return read_json(run / "configs/inference.json")


@dataclass
class Model:
    network: nn.Module
    plan: Plan
    inferer: WindowInferer
    hardware: Hardware

    @classmethod
    def load(cls, run: Path, hardware: Hardware, settings: Settings | None = None) -> "Model":
        parser = parser_for(stored_settings(run) | (settings or {}))
        network, weights = build(parser, "network_def"), run / "models/model.pt"
        load_weights(network, load_tensors(weights), weights)
        return cls(hardware.place(network), Plan.load(run / "configs/plan.json"), build(parser, "inferer"), hardware)

    def logits(self, windows: Tensor) -> Tensor:
        with self.hardware.autocast():
            return self.network(windows)

    def probabilities(self, scan: Scan) -> Iterator[Tensor]:
        """On the scan's own voxels in RAS order, in consecutive blocks along R."""
        self.network.eval()
        image = prepare_image(scan, self.plan)
        if isinstance(self.inferer, WindowInferer):
            blocks = self.inferer.rows(image, self.logits, self.hardware.device)
        else:
            blocks = iter(self.inferer(image[None].to(self.hardware.device), self.logits).float())
        rows = (part.softmax(0) for block in blocks for part in block.split(max(1, 2**24 // block[:, 0].numel()), 1))
        return resample_rows(rows, image.shape[1], scan.upright().shape, len(self.plan.labels))


class Segmenter:
    """``Segmenter.load("runs/a")("scan.nii.gz")`` is the mask, on the file's own axes and in the data set's values."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.models, self.plan = models, models[0].plan
        if any((m.plan.labels, m.plan.channels) != (self.plan.labels, self.plan.channels) for m in models):
            raise InputError("The runs differ in their channels or labels. Give runs on one data set.")

    @classmethod
    def load(cls, *runs: str | PathLike, device: str = "auto", precision: str = "auto") -> "Segmenter":
        """Several runs are an ensemble: their probabilities are averaged."""
        return cls([Model.load(Path(run), Hardware.choose(device, precision)) for run in runs])

    def __call__(self, *channel_files: str | PathLike) -> np.ndarray:
        return self.plan.values[self.segment(self.read(Case("", tuple(map(Path, channel_files)))))[0]]

    def read(self, case: Case, *, quiet: bool = False) -> Scan:
        return read_image(case, len(self.plan.channels), quiet=quiet)

    @torch.no_grad()
    def blocks(self, scan: Scan) -> Iterator[tuple[slice, Tensor, np.ndarray]]:
        """On RAS axes, some rows at a time: which rows, their probabilities, and the likeliest classes."""
        row = 0
        for blocks in zip(*(model.probabilities(scan) for model in self.models)):
            mean = torch.stack(blocks).mean(0) if len(blocks) > 1 else blocks[0]
            best = mean.max(0)
            if not best.values.isfinite().all():
                raise InputError(f"The network gives NaN for {scan.path}. Check its values, or try --precision fp32.")
            yield slice(row, row := row + mean.shape[1]), mean, best.indices.to("cpu", torch.uint8).numpy()

    def segment(self, scan: Scan, keep_probabilities: bool = False) -> tuple[np.ndarray, np.ndarray | None]:
        """Class indices ``[X, Y, Z]``, and on request probabilities ``[X, Y, Z, classes]``."""
        shape = scan.upright().shape
        classes = np.empty(shape, np.uint8)
        kept = np.empty((*shape, len(self.plan.values)), np.float32) if keep_probabilities else None
        for rows, probabilities, best in self.blocks(scan):
            classes[rows] = best
            if kept is not None:
                kept[rows] = probabilities.movedim(0, -1).cpu().numpy()
        return finish_mask(classes, scan, self.plan), None if kept is None else to_own_axes(kept, scan)
