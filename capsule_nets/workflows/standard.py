"""Inference as the transforms and handlers of a usual MONAI bundle, for MONAI's evaluator and MONAI Label's stock app.

They hold a scan's logits whole. None reads a file until it is used, so that a config can be checked from anywhere.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.utils import ensure_tuple

from capsule_nets.workflows.config import defaults
from capsule_nets.workflows.study import input_layout
from capsule_transforms.errors import Problems
from capsule_transforms.files import base_name
from capsule_transforms.inputs import Case, find_inputs, group_channels
from capsule_transforms.masks import MaskFolder
from capsule_transforms.plan import Plan
from capsule_transforms.preprocess import finish_mask, prepare_image, resample_rows
from capsule_transforms.scans import Scan
from capsule_transforms.survey import read_image


@dataclass
class OfBundle:
    bundle_root: str | None

    @cached_property
    def plan(self) -> Plan:
        return Plan.load(Path(self.bundle_root or ".", "configs/plan.json"))

    def cases(self, path: Path) -> list[Case]:
        """Those in a folder; or the one that a file belongs to, with the files of its other channels."""
        problems = Problems()
        cases = find_inputs(path, input_layout(defaults("data"), self.plan), problems)
        problems.raise_if_any("Nothing was segmented.")
        return cases

    def grouped(self, files: Iterable[Path]) -> list[Case]:
        by_name = {str(path.with_name(base_name(path))): [path] for path in files}
        return group_channels(by_name, input_layout(defaults("data"), self.plan), Problems())

    def read(self, files: list[str], *, quiet: bool = True) -> Scan:
        return read_image(Case("", tuple(map(Path, files))), len(self.plan.channels), quiet=quiet)


def list_scans(bundle_root: str | None, path: str | None) -> list[dict]:
    cases = OfBundle(bundle_root).cases(Path(path)) if path else []
    return [{"image": list(map(str, case.images)), "name": case.name} for case in cases]


class PrepareScan(OfBundle):
    """``image``, a file or one for each channel, becomes the network's input."""

    def __call__(self, data: dict) -> dict:
        files = list(map(str, ensure_tuple(data["image"])))
        if len(files) == 1:
            files = list(map(str, self.cases(Path(files[0]))[0].images))
        return data | {"image": prepare_image(self.read(files, quiet=False), self.plan), "image_files": files}


class RestoreMask(OfBundle):
    """``pred``, the logits, becomes class indices ``[1, X, Y, Z]`` on the scan's own grid."""

    def __call__(self, data: dict) -> dict:
        scan, logits = self.read(data["image_files"]), data["pred"].float()
        blocks = resample_rows(iter([logits.softmax(0)]), logits.shape[1], scan.upright().shape, len(logits))
        classes = torch.cat([block.max(0).indices.to("cpu", torch.uint8) for block in blocks]).numpy()
        mask = np.ascontiguousarray(finish_mask(classes, scan, self.plan))
        return data | {"pred": torch.from_numpy(mask)[None], "image_meta_dict": {"original_affine": scan.affine}}


@dataclass
class MaskSaver(OfBundle):
    output_dir: str

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.save)

    def save(self, engine: Any) -> None:
        masks = MaskFolder(Path(self.output_dir), self.plan.analyze_suffix)
        for given, output in zip(engine.state.batch, engine.state.output):
            files = given["image_files"]
            name = given.get("name") or self.cases(Path(files[0]))[0].name
            masks.save(name, self.read(files), self.plan.values[output["pred"][0].numpy()])
