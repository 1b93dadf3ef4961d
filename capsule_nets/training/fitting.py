"""The training loop: handlers that log, validate, and keep a checkpoint to resume from."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import EarlyStopping
from monai.handlers import LrScheduleHandler, TensorBoardStatsHandler
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from capsule_nets.runs.folder import RunFolder
from capsule_nets.runs.tensors import load_tensors, load_weights, tensor_bytes
from capsule_nets.settings import TrainSettings
from capsule_nets.training.processes import entered_on_rank_zero, from_each, on_rank_zero, rank, world_size
from capsule_nets.training.tracking import mlflow_handler
from capsule_nets.training.trainer import Batches, Trainer
from capsule_transforms.errors import InputError
from capsule_transforms.io.files import write_atomically

logger = logging.getLogger(__name__)
CHECKPOINT_SECONDS = 240


@dataclass
class Progress:
    """What a checkpoint holds besides the network, the optimiser and the schedule."""

    step: int = 0
    seconds: float = 0.0
    stopped: bool = False
    history: list[dict[str, float]] = field(default_factory=list)
    best_dice: float = -1.0
    best_step: int = 0
    best_weights: dict | None = None

    def summary(self) -> dict[str, float]:
        return {"steps": self.step, "training seconds": round(self.seconds, 1)}


@contextmanager
def unfinished(folder: RunFolder, inputs: str, names: Sequence[str]) -> Iterator[bool]:
    """Hold the folder of a preparatory training, which writes ``names``, and tell whether it is still to do."""

    def claim() -> bool:
        folder.claim(inputs, processes=world_size())
        folder.check([] if folder.is_finished else names)
        return not folder.is_finished

    with entered_on_rank_zero(folder.held()):
        yield on_rank_zero(claim)


class Fitting:
    """Takes a trainer through its steps, from wherever the run folder left off.

    MONAI's ``CheckpointSaver`` would forget the history and the best score, and its ``ValidationHandler`` needs an
    evaluator, which holds each scan's logits whole.
    """

    def __init__(self, trainer: Trainer, settings: TrainSettings, folder: RunFolder, **stateful: Any) -> None:
        """``stateful`` are further parts with a ``state_dict``, for the checkpoint."""
        self.trainer, self.settings, self.folder, self.stateful = trainer, settings, folder, stateful
        self.progress, self.steps = Progress(), trainer.steps
        self.pending: list[dict[str, Tensor]] = []
        self.news: dict[str, float] = {}  # What this step adds to the history.
        self.saved_at = time.monotonic()

    def fit(self, batches: Batches, validate: Callable[[], float] | None = None) -> Progress:
        checkpoint = self.folder.checkpoint
        if stored := on_rank_zero(lambda: load_tensors(checkpoint) if checkpoint.is_file() else None):
            self.resume(stored)
        if self.progress.step < self.steps and not self.progress.stopped:
            self.run(batches, validate)
        if self.progress.best_weights:
            self.trainer.network.load_state_dict(self.progress.best_weights)
        return self.progress

    def run(self, batches: Batches, validate: Callable[[], float] | None) -> None:
        first, trainer = self.progress.step, self.trainer
        engine = trainer.engine(batches, first)
        self.stopper = self.early_stopping(engine)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.measure, validate)
        if trainer.scheduler is not None and not trainer.waits_for_plateau:
            LrScheduleHandler(trainer.scheduler, print_lr=False, epoch_level=False).attach(engine)
        writer = None if rank() else self.attach_loggers(engine, first)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.after_step)
        name, self.saved_at = self.folder.path.name, time.monotonic()
        pause = 1 if sys.stderr.isatty() else 30  # A log file keeps every redrawn bar.
        self.bar = tqdm(desc=name, total=self.steps, initial=first, unit="step", mininterval=pause, disable=rank() > 0)
        try:
            engine.run()
        finally:
            self.bar.close()
            if writer:
                writer.close()

    def attach_loggers(self, engine: Engine, first: int) -> SummaryWriter:
        when: dict[str, Any] = {"iteration_log": lambda *_: bool(self.news), "output_transform": lambda _: self.news}
        writer = SummaryWriter(self.folder.path / "tensorboard", purge_step=first + 1, flush_secs=10)
        TensorBoardStatsHandler(writer, epoch_log=False, **when).attach(engine)
        if handler := mlflow_handler(self.settings, self.folder.path, **when):
            handler.attach(engine)
        return writer

    def early_stopping(self, engine: Engine) -> EarlyStopping | None:
        if not self.trainer.parser["early_stop"]:
            return None
        patience = math.ceil(self.settings.early_stop / self.settings.val_interval)
        stopper = EarlyStopping(patience, lambda dice: dice, engine)  # type: ignore[arg-type,return-value]
        for row in self.progress.history:  # A resumed run has been waiting already.
            if "validation_dice" in row:
                stopper(row["validation_dice"])  # type: ignore[arg-type]
        return stopper

    def is_due(self, interval: int) -> bool:
        return self.progress.step % max(interval, 1) == 0 or self.progress.step == self.steps

    def measure(self, engine: Any, validate: Callable[[], float] | None) -> None:
        """Note the step's losses and, where they are due, their means and the validation Dice."""
        progress, trainer = self.progress, self.trainer
        progress.step, self.news = engine.state.iteration, {}
        self.pending.append({"loss": engine.state.output["loss"].detach()} | getattr(trainer.loss, "terms", {}))
        validates = validate is not None and self.is_due(self.settings.val_interval)
        self.saves = self.is_due(self.steps // 10)
        if validates or self.saves or self.is_due(min(self.steps // 100, 100)):
            # The only place where the host waits for the device, and the processes compare notes.
            own = {name: torch.stack([each[name] for each in self.pending]).mean().item() for name in self.pending[0]}
            everyones = from_each(lambda: (own, time.monotonic() - self.saved_at))
            self.pending.clear()
            self.saves |= everyones[0][1] > CHECKPOINT_SECONDS
            means = {name: sum(each[name] for each, _ in everyones) / len(everyones) for name in own}
            self.require_finite(math.isfinite(means["loss"]), "loss is")
            self.log(means | {"learning_rate": trainer.optimizer.param_groups[0]["lr"]})
            self.bar.set_postfix(loss=f"{means['loss']:.3f}", refresh=False)
        if (validates or self.saves) and world_size() > 1:
            # Each process has normalised its own last batch, and on unlike machines Soap finds unlike eigenvectors.
            for tensor in trainer.network.state_dict().values():
                torch.distributed.broadcast(tensor, 0)
        if validate and validates:
            self.note_validation(validate())
            progress.stopped = bool(engine.should_terminate)

    def after_step(self, _: Engine) -> None:
        if self.saves or self.progress.stopped:
            on_rank_zero(self.save)
        self.bar.update()

    def require_finite(self, is_finite: bool, what: str) -> None:
        if not is_finite:
            raise InputError(
                f"The {what} not finite by step {self.progress.step}; nothing from after that was saved. "
                "Try a lower --learning_rate or --precision fp32, in a new --output_dir."
            )

    def log(self, values: dict[str, float]) -> None:
        self.progress.history.append({"step": self.progress.step} | values)
        self.news |= values

    def note_validation(self, dice: float) -> None:
        progress = self.progress
        self.log({"validation_dice": dice})
        if self.trainer.waits_for_plateau:
            self.trainer.scheduler.step(dice)
        if dice > progress.best_dice:
            progress.best_dice, progress.best_step = dice, progress.step
            progress.best_weights = deepcopy(self.trainer.network.state_dict())
        if self.stopper:
            self.stopper(dice)  # type: ignore[arg-type]

    def parts(self) -> dict[str, Any]:
        parts = {"optimizer": self.trainer.optimizer, "scheduler": self.trainer.scheduler} | self.stateful
        return {name: part for name, part in parts.items() if part is not None}

    def save(self) -> None:
        weights, now = self.trainer.network.state_dict(), time.monotonic()
        self.require_finite(
            bool(torch.stack([each.isfinite().all() for each in weights.values()]).all()), "weights are"
        )
        self.progress.seconds += now - self.saved_at
        self.saved_at = now
        states = {name: part.state_dict() for name, part in self.parts().items()}
        content = tensor_bytes(states | {"network": weights, "progress": vars(self.progress)})
        write_atomically(self.folder.checkpoint, content)

    def resume(self, checkpoint: dict) -> None:
        load_weights(self.trainer.network, checkpoint["network"], self.folder.checkpoint)
        for name, part in self.parts().items():
            part.load_state_dict(checkpoint[name])
        for weight, state in self.trainer.optimizer.state.items():  # Fused optimisers assume the weight's own layout.
            for name, value in state.items():
                if isinstance(value, Tensor) and value.ndim > 1 and value.shape == weight.shape:
                    state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
        self.progress = Progress(**checkpoint["progress"])
        logger.info("Resuming %s at step %d of %d.", self.folder.path, self.progress.step, self.steps)
