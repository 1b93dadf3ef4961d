"""What inference.json gives MONAI's evaluator, besides the pipeline that every way of segmenting shares.

None of these reads a file until it is used, so that a config can be checked from anywhere.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from monai.bundle import ConfigParser

from capsule_nets.inference.model import apply
from capsule_nets.runs.components import build
from capsule_nets.runs.stored import Run
from capsule_nets.settings import Settings
from capsule_nets.training.data import layout_of
from capsule_transforms.datasets.cases import Case, find_inputs
from capsule_transforms.errors import Problems
from capsule_transforms.io.images import digest, read_image
from capsule_transforms.io.masks import mask_files
from capsule_transforms.io.outputs import OutputFolder


@dataclass
class OfBundle:
    bundle_root: str | None

    @cached_property
    def run(self) -> Run:
        return Run(Path(self.bundle_root or "."))

    def cases(self, path: Path) -> list[Case]:
        """List the cases in a folder; or the one that a file belongs to, with the files of its other channels."""
        problems = Problems()
        cases = find_inputs(path, layout_of(Settings(), self.run.plan), problems)
        problems.raise_if_any("Nothing was segmented.")
        return cases


def list_scans(bundle_root: str | None, path: str | None) -> list[dict]:
    cases = OfBundle(bundle_root).cases(Path(path)) if path else []
    return [{"image": list(map(str, case.images)), "name": case.name} for case in cases]


@dataclass
class MaskSaver(OfBundle):
    """Writes masks as the plain command does. MONAI's ``SaveImaged`` would overwrite a file of the same name."""

    output_dir: str

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.save)

    def save(self, engine: Any) -> None:
        folder, plan = OutputFolder(Path(self.output_dir)), self.run.plan
        for given, output in zip(engine.state.batch, engine.state.output):
            paths = list(map(Path, given["image_files"]))
            name, scan = given.get("name") or self.cases(paths[0])[0].name, read_image(paths, quiet=True)
            contents = mask_files(scan, output["pred"][0].numpy(), plan.values, plan.analyze_suffix)
            folder.write({name + suffix: content for suffix, content in contents.items()}, [digest(scan.voxels)])


class PrepareScan(OfBundle):
    """The whole pre-processing, as the configs of formats 1 and 2 name it."""

    key = "preprocessing"

    def __call__(self, data: dict) -> dict:
        return apply(build(ConfigParser(self.run.inference), self.key), data)


class RestoreMask(PrepareScan):
    """The whole post-processing, as those configs name it."""

    key = "postprocessing"
