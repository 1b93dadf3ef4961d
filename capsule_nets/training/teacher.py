"""Learning from unlabelled scans: a running average of the network labels them, and the network trains on those too."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from capsule_nets.inference.doubt import class_sums, expected_dice, odd_sizes
from capsule_nets.inference.model import Model
from capsule_nets.inference.windows import WindowInferer
from capsule_nets.runs.tensors import weights_of
from capsule_nets.training.processes import on_rank_zero, shared_out, world_size
from capsule_nets.training.recipe import Recipe
from capsule_transforms import KeepLargestd
from capsule_transforms.augmentation.patches import Patches
from capsule_transforms.augmentation.prepared import CaseStore, Prepared, opened
from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.preprocessing.restoring import restored_blocks

ROUNDS, FIRST_ROUND = 24, 4  # The rounds before the first have only the labelled cases.
LABELLED_VOXELS = 0.4  # Of the voxels that a round trains on.
LABELLING_SHARE = 0.15  # About what that adds to its time.
FEWEST_SCANS = 4
KEPT = (0.6, 0.95)  # The surest part of the scans, in the first round and in the last.


class Teacher:
    """Stands in for the labelled ``patches``. In each round it labels the next few ``scans``, and mixes them in.

    It segments whole scans, as inference does, so that it can drop stray pieces and masks of an implausible size, and
    so that patches can be placed on the structures. That costs far less than a second forward pass in every step.
    """

    def __init__(
        self, recipe: Recipe, model: Model, patches: Patches, scans: Sequence[Fingerprint], store: CaseStore
    ) -> None:
        self.recipe, self.plan, self.student = recipe, recipe.plan, model.network
        self.labelled = self.patches = patches
        plan, steps = self.plan, self.plan.max_steps / ROUNDS
        averaging = get_ema_multi_avg_fn(1 - 1 / max(steps / 2, 1))
        self.average = AveragedModel(self.student, multi_avg_fn=averaging, use_buffers=True)
        self.model = replace(model, network=deepcopy(self.student))  # The average, as it was when the round began.
        if isinstance(inferer := model.inferer, WindowInferer):  # One look at more scans is worth more than several.
            locator = inferer.locator and replace(inferer.locator, scales=[1.0])
            self.model.inferer = replace(inferer, mirror_axes=(), locator=locator)
        self.round, self.mixed_in = 0, 0
        self.clean = KeepLargestd(classes=plan.for_config()["largest_classes"], together=plan.classes_touch)
        self.share = min(recipe.settings.unlabelled_share, len(scans) / (len(scans) + len(patches.cases)))
        voxels = LABELLED_VOXELS * steps * world_size() * plan.batch_size * math.prod(plan.patch_size)
        swept = recipe.with_plan(refine_scales=[1.0], average_mirrors=False).swept_voxels(scans)
        self.at_once = min(max(round(voxels / swept), FEWEST_SCANS), len(scans))
        order = np.random.default_rng([recipe.settings.seed, 4]).permutation(len(scans))
        used = [scans[index] for index in order[: self.at_once * (ROUNDS - FIRST_ROUND)]]
        self.scans, self.store = recipe.prepare(used, store, with_labels=False, skips_unlike=True), store
        self.at_once = min(self.at_once, len(self.scans))

    def __call__(self, draw: int) -> dict[str, Tensor]:
        self.average.update_parameters(self.student)
        if (now := draw // world_size() * ROUNDS // self.plan.max_steps) != self.round:
            self.round = now
            # Each process has normalised its own batches, and only the first one's average is stored.
            self.model.network.load_state_dict(on_rank_zero(weights_of, self.average.module))
        if self.mixed_in != self.round >= FIRST_ROUND:
            self.mixed_in, self.patches = self.round, replace(self.labelled, cases=self.cases_of_round())
        return self.patches(draw)

    def cases_of_round(self) -> list[Prepared]:
        """List the labelled cases and the newly labelled scans, each as often as gives the scans their share."""
        first, plan = (self.round - FIRST_ROUND) * self.at_once, self.plan
        scans = [self.scans[index % len(self.scans)] for index in range(first, first + self.at_once)]
        masks = list(shared_out(self.label, scans))
        kept = math.ceil(np.interp(self.round, (FIRST_ROUND, ROUNDS - 1), KEPT) * len(scans))
        surest = sorted((k for k, (sureness, _) in enumerate(masks) if sureness), key=lambda k: -masks[k][0])[:kept]
        store, is_soft = self.store.emptied("pseudo_labels"), self.recipe.settings.planner
        taught = [store.with_label(scans[k], masks[k][1], is_soft, plan.locator_zoom) for k in surest]
        labelled = list(self.labelled.cases)
        count = 4 * (len(labelled) + len(taught))
        parts = (labelled, 1 - self.share), (taught, self.share)
        return [case for cases, share in parts if cases for case in cases * max(round(share * count / len(cases)), 1)]

    @torch.no_grad()
    def label(self, scan: Prepared) -> tuple[float, Tensor]:
        """Return the mean Dice that the probabilities expect of the mask, or 0 if it is implausible; and the mask."""
        image, count = opened(scan.image), len(self.plan.labels)
        classes, sureness = torch.empty(image.shape[1:], dtype=torch.uint8), torch.empty(image.shape[1:])
        totals = torch.zeros(count)
        for rows, probabilities in restored_blocks([self.model.logits(image)], image.shape[1:]):
            sureness[rows], classes[rows] = probabilities.max(0)
            totals += probabilities.sum((1, 2, 3)).cpu()
        self.clean({"pred": classes[None]})
        sums = class_sums(totals, sureness, classes)
        is_plausible = not odd_sizes(sums[2] * np.prod(self.plan.spacing), self.plan)
        return (expected_dice(sums) or 0.0) * is_plausible, classes

    def state_dict(self) -> dict[str, Any]:
        return {"round": self.round, "average": self.average.state_dict(), "labeller": self.model.network.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.round = state["round"]
        self.average.load_state_dict(state["average"])
        self.model.network.load_state_dict(state["labeller"])
