"""A config with its plan filled in, and the parts that are built from it."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from torch import nn
from tqdm import tqdm

from capsule_nets.hardware import Hardware
from capsule_nets.inference.model import prepare, steps_of
from capsule_nets.inference.windows import STRETCH_STEP
from capsule_nets.runs.components import MODEL_KEYS, Config, build, root_cause, spelled_out
from capsule_nets.runs.plan import Plan
from capsule_nets.runs.stored import Run
from capsule_nets.settings import TrainSettings
from capsule_nets.training.data import TrainingData
from capsule_nets.training.planner import Planner, class_weights, locator_share
from capsule_nets.training.trainer import Trainer
from capsule_transforms import Resampled
from capsule_transforms.augmentation.patches import Patches
from capsule_transforms.augmentation.prepared import CaseStore, Prepared, soft_label
from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.errors import InputError, Problems
from capsule_transforms.io.images import read_image
from capsule_transforms.io.labels import read_classes

logger = logging.getLogger(__name__)
REHEARSAL_STEPS = 1000  # Long enough that a rehearsal stays in the warm-up.


def output_shape(network: nn.Module, shape: Sequence[int], hardware: Hardware) -> tuple[int, ...] | str:
    """Return the shape of the network's output for one input of ``shape``, or the cause of its failure."""
    try:
        with torch.no_grad(), hardware.autocast():
            return tuple(network.eval()(torch.zeros(1, *shape, device=hardware.device)).shape[1:])
    except (RuntimeError, ValueError, AttributeError, IndexError, AssertionError) as error:
        return root_cause(error)


@dataclass(frozen=True)
class Recipe:
    """The settings and the plan of a training on ``cases``."""

    settings: TrainSettings
    plan: Plan
    cases: Sequence[Fingerprint]
    hardware: Hardware

    @classmethod
    def planned(
        cls, data: TrainingData, cases: Sequence[Fingerprint], hardware: Hardware, start: Plan | None
    ) -> Recipe:
        """Plan from ``cases`` alone, and check that the config and every other case can follow."""
        settings = data.settings
        follows_dims = "spatial_dims" in json.dumps(settings.network_def).replace('"spatial_dims":', "")
        plan = Planner(cases, data.meaning, settings, follows_dims, start).plan()
        for key, value in plan.network_shape().items():
            if key.endswith("channels") and getattr(settings, key) not in (None, value):
                raise InputError(f"{key} is {getattr(settings, key)}, but the data needs {value}. Set --{key} {value}.")
        if len(settings.class_weights or plan.labels) != len(plan.labels):
            raise InputError(f"There are {len(plan.labels)} classes with the background. Give as many --class_weights.")
        recipe = cls(settings, plan, cases, hardware)
        recipe.check_grids(data.labelled + data.unlabelled * bool(settings.pretrain_steps))
        return recipe.fitted_to_network()

    def parser(self, **values: Any) -> ConfigParser:
        settings, planned = self.settings, self.plan.for_config()
        weights = settings.class_weights or class_weights(self.cases, self.plan, settings.class_balance)
        options = {key: value for key, value in planned.items() if key in TrainSettings.model_fields}
        return settings.parser(**options | {"plan": planned, "class_weights": weights} | values)

    def with_plan(self, **changes: Any) -> Recipe:
        return replace(self, plan=replace(self.plan, **changes))

    def check_grids(self, cases: Sequence[Fingerprint]) -> None:
        problems = Problems()
        for step in [step for step in steps_of(build(self.parser(), "preprocessing")) if isinstance(step, Resampled)]:
            for each in cases:
                with problems.collected():
                    step.shape_of(each.case.images[0], each.shape, each.spacing)
        problems.raise_if_any("Nothing was trained.")

    def fitted_to_network(self) -> Recipe:
        """Try the network on a patch. One that takes only some sizes, as some of MONAI's do, gets only the patch's."""
        plan, network = self.plan, self.hardware.place(build(self.parser(), "network_def"))
        patch, classes = plan.network_patch, len(plan.labels)
        if (found := output_shape(network, (plan.in_channels, *patch), self.hardware)) != (classes, *patch):
            raise InputError(
                f"network_def should map {(plan.in_channels, *patch)} to {(classes, *patch)}, but gives: {found}. Set "
                f"its in_channels to {plan.in_channels} and its out_channels to {classes}, and check --spatial_dims "
                "and --patch_size."
            )
        odd = [size + STRETCH_STEP for size in patch]
        is_ours = type(network).__module__.startswith("capsule_nets.")
        if is_ours or output_shape(network, (plan.in_channels, *odd), self.hardware) == (classes, *odd):
            return self
        return self.with_plan(stretch=1.0, window_size=plan.patch_size)

    def model_config(self) -> Config:
        """Return the network and the pipeline, spelled out for inference.json."""
        parser = self.parser()
        for key in ("pose", "augmentation", *MODEL_KEYS):
            build(parser, key)
        return {key: spelled_out(parser, key) for key in MODEL_KEYS}

    @property
    def keeps_frame(self) -> bool:
        """Whether this fine-tunes a model whose frame still serves. The cases are then turned into that frame."""
        start = self.settings.start_from
        return bool(start and self.plan.frame_side and Run(start).plan.frame_side == self.plan.frame_side)

    def prepare(
        self, cases: Sequence[Fingerprint], store: CaseStore, *, with_labels: bool = True, skips_unlike: bool = False
    ) -> list[Prepared]:
        plan, preprocessing, prepared = self.plan, build(self.parser(), "preprocessing"), []
        orienter = None
        if self.keeps_frame:
            orienter = build(self.parser(bundle_root="@start_from"), "inferer::orienter")
        for each in tqdm(cases, "Preparing", unit="case", leave=False, delay=2):
            scan, classes = read_image(each.case.images, len(plan.channels), quiet=True), None
            if with_labels and each.case.label:
                stored = read_classes(each.case.label, scan, plan.labels, plan.label_aliases)
                classes = torch.from_numpy(scan.on_ras_axes(stored).copy())
            try:
                image = prepare(preprocessing, scan, allow_unlike=not skips_unlike)["image"]
            except InputError:
                if not skips_unlike:
                    raise
                logger.warning("Not learning from %s, which is unlike the labelled scans.", scan.path)
                continue
            if orienter and (turn := orienter.turn(image)):
                if classes is not None:
                    classes = turn.upright(soft_label(classes, image.shape[1:])[:1], "nearest")[0]
                image = turn.upright(image)
            prepared.append(store.prepare(image, classes, self.settings.planner, plan.locator_zoom))
        return prepared

    def store(self, spill: Path) -> CaseStore:
        return CaseStore(self.hardware.device, spill, self.settings.memory_gb * 1e9)

    def patches(self, prepared: Sequence[Prepared], **values: Any) -> Patches:
        plan, parser, given = self.plan, self.parser(**values), self.settings.locator_share
        sizes = {key: getattr(plan, key) for key in ("patch_size", "spacing", "slice_axis", "slices", "batch_size")}
        return Patches(
            cases=prepared,
            classes=len(plan.labels),
            mirror_axes=plan.mirror_axes,
            device=self.hardware.device,
            seed=self.settings.seed,
            foreground_share=plan.foreground_share,
            locator_share=locator_share(plan.max_steps) if given is None else given,
            augmentation=build(parser, "augmentation"),
            pose=build(parser, "pose"),
            **sizes,
        )

    def swept_voxels(self, cases: Sequence[Fingerprint]) -> float:
        """Estimate how many voxels go through the network when one of the cases is segmented."""
        plan = self.plan
        grid = np.mean([(each.extent / plan.spacing).prod() for each in cases])
        mirrors = 2 ** (len(plan.mirror_axes) * plan.average_mirrors)
        if not plan.locator_zoom:
            return float(mirrors * grid)
        boxes = mirrors * len(plan.refine_scales) * plan.batch_size * np.prod(plan.patch_size)
        return float(grid * np.prod(plan.locator_zoom) + boxes)

    def seconds_a_step(self, prepared: Sequence[Prepared]) -> float:
        trainer = Trainer(self.parser(max_steps=REHEARSAL_STEPS), self.hardware)
        return trainer.seconds_a_step(trainer.batches_of(self.patches(prepared)))
