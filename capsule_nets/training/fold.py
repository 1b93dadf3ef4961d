"""Training one fold: plan, claim the folder, fit, write the bundle, and score the held-out cases."""

import logging
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from monai.bundle import ConfigParser

from capsule_nets.analysis.pages import aligned
from capsule_nets.analysis.scoring import RESULT_FILES, Results, publish, score_against_truth, store_scores, unscored
from capsule_nets.analysis.scoring import mean_dice as dice_of
from capsule_nets.hardware import Hardware
from capsule_nets.inference.model import Model
from capsule_nets.inference.segmenter import Segmenter
from capsule_nets.runs.bundle import bundle_files
from capsule_nets.runs.folder import RunFolder
from capsule_nets.runs.plan import Plan
from capsule_nets.runs.stored import FRAME_FILE, Run, file_digest, read_record
from capsule_nets.runs.tensors import load_tensors, load_weights, tensor_bytes, weights_of
from capsule_nets.training.data import Split, TrainingData
from capsule_nets.training.fine_tuning import continued, take_weights
from capsule_nets.training.fitting import Fitting, Progress
from capsule_nets.training.orienting import frame_steps, learn_frame, seconds_a_frame_step
from capsule_nets.training.planner import plan_rows
from capsule_nets.training.pretraining import load_stem, pretrain_stem
from capsule_nets.training.processes import entered_on_rank_zero, on_rank_zero, shared_out, spill_folder, world_size
from capsule_nets.training.recipe import Recipe
from capsule_nets.training.teacher import LABELLING_SHARE, Teacher
from capsule_nets.training.tracking import log_scores
from capsule_nets.training.trainer import Trainer
from capsule_transforms.augmentation.prepared import Prepared
from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.datasets.people import people_of, person_digests
from capsule_transforms.errors import InputError
from capsule_transforms.io.files import json_text

logger = logging.getLogger(__name__)
SCORING_SECONDS = 5  # What --minutes keeps for the report. Scoring a case takes about as long as preparing three.


@dataclass
class Fold:
    """One training into ``folder``. Under torchrun, every process calls :meth:`train`."""

    data: TrainingData
    fold: int | str
    path: Path
    hardware: Hardware

    def __post_init__(self) -> None:
        self.settings = self.data.settings.model_copy(update={"fold": self.fold})
        self.folder = RunFolder(self.path, "train", self.settings.as_json())
        self.start = Run(self.settings.start_from) if self.settings.start_from else None
        self.split: Split = self.data.split(self.fold)
        self.pretrains = bool(self.settings.pretrain_steps and not self.settings.pretrained)
        self.unlabelled = self.split.unlabelled if self.settings.unlabelled_share else []

    def given_stem(self) -> tuple[dict, Path] | None:
        if not self.settings.pretrained:
            return None
        stem, path = load_stem(self.settings.pretrained)
        allowed = {each.image_digest for each in self.split.images}
        known = {each.image_digest for each in self.data.labelled + self.data.unlabelled}
        if seen := (known - allowed) & set(stem["seen"]):
            raise InputError(
                f"{self.settings.pretrained} was pre-trained on {len(seen)} scans of the held-out people, so the score "
                "would not be fair. Leave out --pretrained, and each fold pre-trains without them."
            )
        return stem, path

    def inputs_digest(self) -> str:
        stem, weights = self.given_stem(), [self.start.digest] if self.start else []
        return self.data.digest(stem and file_digest(stem[1]), *weights)

    def scored_cases(self) -> list[Fingerprint]:
        """List the held-out cases, without the people that the fine-tuned weights already know."""
        known = self.start.knows(self.data.labelled, self.settings.subject_pattern) if self.start else ()
        return [each for each in self.split.held_out if each.case.name not in known]

    def is_finished(self) -> bool:
        if self.folder.is_finished:
            self.folder.claim(self.inputs_digest())
            load_tensors(Run(self.path).weights)
        return self.folder.is_finished

    def train(self, started: float) -> None:
        """``started`` is the ``time.monotonic()`` from which ``--minutes`` counts."""
        with entered_on_rank_zero(self.folder.held()) as record, spill_folder(self.folder.spill) as spill:
            if on_rank_zero(self.is_finished):
                logger.info("%s is already finished.", self.path)
                return
            settings, split = self.settings, self.split
            if "plan" in record:
                recipe = Recipe(settings, Plan.from_json(record["plan"]), split.available, self.hardware)
            else:
                recipe = Recipe.planned(
                    self.data, split.available, self.hardware, self.start.plan if self.start else None
                )
            model_config, preparing = recipe.model_config(), time.monotonic()
            prepared = recipe.prepare(split.training, store := recipe.store(spill))
            if settings.minutes and "plan" not in record:
                scoring = 3 * (time.monotonic() - preparing) * len(split.held_out) / len(split.training)
                recipe = recipe.with_plan(**on_rank_zero(self.timed_steps, recipe, prepared, started - scoring))
            share = settings.unlabelled_share if self.unlabelled else 0
            trainer = Trainer(recipe.parser(unlabelled_share=share), self.hardware)
            if self.start:
                take_weights(trainer.network, self.start, recipe.plan)
            contents = bundle_files(settings, model_config, recipe.plan, hasattr(trainer.network, "class_layer"))
            stem = on_rank_zero(self.claim, recipe.plan, list(contents))
            if self.pretrains:
                pretraining = RunFolder(self.path / "pretraining", "pretrain", settings.as_json())
                pretrain_stem(recipe, split.images, pretraining, self.data.digest())
                stem = on_rank_zero(load_stem, pretraining.path)
            if stem:
                load_weights(getattr(trainer.network, "stem", trainer.network), stem[0]["stem"], stem[1])

            if recipe.plan.frame_side:
                orienting = RunFolder(self.path / "orienting", "orient", settings.as_json())
                frame = learn_frame(recipe, prepared, orienting, self.data.digest())
                on_rank_zero(self.folder.write, {FRAME_FILE: frame})

            options = {"overlap": settings.overlap, "bundle_root": str(self.path.absolute())}
            parser = ConfigParser(model_config | options | settings.imports)
            model = Model.around(trainer.network, recipe.plan, parser, self.hardware)
            score = partial(score_against_truth, segmenter=Segmenter([model], allow_unlike=True))

            def validate() -> float:
                return dice_of(scores for _, scores in shared_out(partial(score, tolerance=None), split.validation))

            patches = recipe.patches(prepared)
            teacher = Teacher(recipe, model, patches, self.unlabelled, store) if self.unlabelled else None
            fitting = Fitting(trainer, settings, self.folder, teacher=teacher)
            progress = fitting.fit(trainer.batches_of(teacher or patches), validate if split.validation else None)
            del prepared, patches, teacher, fitting
            left = on_rank_zero(self.write_bundle, contents, trainer, progress)
            for case, outcome in zip(left, shared_out(partial(score, tolerance=settings.tolerance), left)):
                on_rank_zero(store_scores, self.folder, case, *outcome)
            on_rank_zero(self.finish, recipe.plan, trainer, progress)
        logger.info("%s took %.0f s.", self.path, time.monotonic() - started)

    def timed_steps(self, recipe: Recipe, prepared: list[Prepared], started: float) -> dict:
        """Return the plan's fields for as many steps as fit into what is left of ``--minutes``."""
        seconds, minutes = recipe.seconds_a_step(prepared), self.settings.minutes or 0
        left = 60 * minutes - (time.monotonic() - started) - SCORING_SECONDS
        seconds *= 1 + LABELLING_SHARE * bool(self.unlabelled)
        # A short training's frame takes up to two thirds of its time.
        left -= min(seconds_a_frame_step(recipe, prepared) * frame_steps(left / seconds), 2 / 3 * left)
        steps = max(int(0.97 * left / seconds) - self.pretrains * self.settings.pretrain_steps, 10)
        reason = f"{minutes:g} minutes, at {seconds:.3f} s a step"
        return {"max_steps": steps, "reasons": recipe.plan.reasons | {"max_steps": reason}}

    def seen(self, cases: list[Fingerprint], *, with_labels: bool = False) -> tuple[list[str], list[str]]:
        """List the digests of the cases' images and people, with those that any fine-tuned weights know."""
        images, people = self.start.seen(with_labels=with_labels) if self.start else (set(), set())
        named: dict[str, str | None] = {}
        for group in (self.data.labelled + self.data.unlabelled, self.data.labelled):
            named |= people_of([each.case for each in group], self.settings.subject_pattern)
        people |= person_digests(named[each.case.name] for each in cases)
        return sorted(images | {each.image_digest for each in cases}), sorted(people)

    def claim(self, plan: Plan, names: list[str]) -> tuple[dict, Path] | None:
        """Take the folder if no file is in the way, show the plan, and return any stem that was given."""
        split, stem = self.split, self.given_stem()
        folds = {"folds.json": json_text(self.data.folds)} if split.held_out else {}
        if read_record(self.path).get("format_version", 3) > 2:
            self.folder.check([*names, *RESULT_FILES, "history.json", *[FRAME_FILE] * bool(plan.frame_side)])
        self.folder.check(name for name in folds if self.folder.read_json(name) != self.data.folds)
        images, people = self.seen(split.images if self.pretrains or self.unlabelled else split.available)
        record: dict = {"processes": world_size(), "plan": plan.as_json(), "seen_people": people}
        record["seen"] = sorted({*images, *(stem[0]["seen"] if stem else ())})
        if (labelled := self.seen(split.available, with_labels=True))[0] != record["seen"]:
            record["seen_labelled"] = {"images": labelled[0], "people": labelled[1]}
        self.folder.claim(self.inputs_digest(), **record)
        self.folder.write(folds)
        held_out = f", and holding out {self.data.head_count(split.held_out)}" * bool(split.held_out)
        cases = self.data.head_count(split.training) + f" and {len(self.unlabelled)} unlabelled" * bool(self.unlabelled)
        logger.info("Training on %s%s, on %s.", cases, held_out, self.hardware)
        logger.info("%s\n", aligned(plan_rows(plan)))
        return stem

    def write_bundle(self, contents: dict, trainer: Trainer, progress: Progress) -> list[Fingerprint]:
        """Write the bundle, and list the cases that are still to be scored."""
        weights = weights_of(trainer.network)
        history = continued(self.start.history if self.start else [], progress.history)
        self.folder.write(contents | {"history.json": json_text(history), "models/model.pt": tensor_bytes(weights)})
        if known := len(self.split.held_out) - len(self.scored_cases()):
            logger.info(
                "Not scoring %d held-out case(s) of people that %s was trained on.", known, self.settings.start_from
            )
        return unscored(self.folder, self.scored_cases())

    def add_results(self, results: Results) -> None:
        results.gather(self.path, self.scored_cases(), self.fold if isinstance(self.fold, int) else None)
        results.histories[f"fold {self.fold}"] = Run(self.path).history

    def finish(self, plan: Plan, trainer: Trainer, progress: Progress) -> None:
        settings, results = self.settings, Results(self.data.subjects, self.settings.tolerance)
        self.add_results(results)
        about = {
            "network": type(trainer.network).__name__,
            "parameters": sum(each.numel() for each in trainer.network.parameters()),
            "training cases": len(self.split.training),
            "training people": len({self.data.subjects[each.case.name] for each in self.split.training}),
            **({"unlabelled scans": len(self.unlabelled)} if self.unlabelled else {}),
            "split": "fixed" if settings.held_out else Path(settings.split).name,
            "fold": self.fold,
            "patch": " × ".join(map(str, plan.patch_size)),
            "hardware": str(self.hardware) + f", in each of {world_size()} processes" * (world_size() > 1),
            **progress.summary(),
        }
        summary = publish(self.folder, results, plan, about, plan_rows(plan))
        log_scores(settings, self.path, summary)
        self.folder.finish(summary)
