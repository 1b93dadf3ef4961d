"""The training loop: MONAI's trainer, with handlers that log, validate and keep a checkpoint to resume from."""

import inspect
import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.bundle import ConfigParser
from monai.engines import IterationEvents
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from capsule_nets.workflows import team
from capsule_nets.workflows.config import build
from capsule_nets.workflows.hardware import Hardware
from capsule_nets.workflows.run_folder import RunFolder, load_tensors, load_weights, save_tensors
from capsule_transforms.errors import InputError

logger = logging.getLogger(__name__)
CHECKPOINT_SECONDS = 240
BATCH_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d)


def one_cycle(optimizer: Optimizer, steps: int, warm_up: float = 0.1) -> LambdaLR:
    """Up in a line, then down along a cosine. Torch's ``OneCycleLR`` divides by zero for some short runs."""

    def factor(step: int) -> float:
        rising = (step + 1) / max(warm_up * steps, 1)
        return min(rising, 0.5 + 0.5 * math.cos(math.pi * max(step / steps - warm_up, 0) / (1 - warm_up)))

    return LambdaLR(optimizer, factor)


def seed_step(seed: int, step: int, device: torch.device) -> None:
    """Reseeding at every step leaves no random state to store."""
    value = int(np.random.SeedSequence([seed, 2, step]).generate_state(1)[0])
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(value)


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


class Training:
    """Fits the ``network_def`` of a config to ``batches(step)``, from wherever the run folder left off."""

    def __init__(self, parser: ConfigParser, hardware: Hardware, folder: RunFolder) -> None:
        self.hardware, self.folder = hardware, folder
        self.network: nn.Module = hardware.place(build(parser, "network_def"))
        self.loss, self.optimizer, self.scheduler = (
            build(parser, key) for key in ("loss", "optimizer", "lr_scheduler")
        )
        if isinstance(self.loss, nn.Module):
            self.loss.to(hardware.device)
        self.seed, self.steps, self.val_interval, self.early_stop, self.clip_norm = (
            parser[key] for key in ("seed", "max_steps", "val_interval", "early_stop", "clip_norm")
        )
        self.frozen_from = self.steps * (1 - parser["frozen_norm_share"])
        self.batch_norms = [each for each in self.network.modules() if isinstance(each, BATCH_NORMS)]
        self.needs_validation = isinstance(self.scheduler, ReduceLROnPlateau)
        if (self.needs_validation or self.early_stop) and not self.val_interval:
            raise InputError("A plateau schedule and early_stop need validation. Set --val_interval.")
        # Only a loss that knows capsules can use more than the logits.
        self.takes_label = "label" in inspect.signature(self.network.forward).parameters and hasattr(self.loss, "terms")
        self.make_trainer, self.inferer = build(parser, "train::trainer"), build(parser, "train::inferer")
        self.progress = Progress()
        self.pending: list[dict[str, Tensor]] = []

    def forward(self, image: Tensor, network: nn.Module, label: Tensor) -> Any:
        if self.progress.step >= self.frozen_from:  # Augmented batches differ too much to stand for all scans.
            for layer in self.batch_norms:
                layer.eval()
        with self.hardware.autocast():
            output = self.inferer(image, network, *[label] * self.takes_label)
        return output.float() if isinstance(output, Tensor) else output

    def fit(
        self, batches: Callable[[int], tuple[Tensor, Tensor]], validate: Callable[[], float] | None = None
    ) -> Progress:
        if checkpoint := self.last_checkpoint():
            self.resume(checkpoint)
        if self.progress.step < self.steps and not self.progress.stopped:
            self.run(batches, validate)
        if self.progress.best_weights:
            self.network.load_state_dict(self.progress.best_weights)
        return self.progress

    def run(self, batches: Callable[[int], tuple[Tensor, Tensor]], validate: Callable[[], float] | None) -> None:
        def prepare_batch(step: int, *_: Any) -> tuple:
            draw = step * team.size() + team.rank()
            seed_step(self.seed, draw, self.hardware.device)
            inputs, target = batches(draw)
            return inputs, target, (target,), {}

        first, network = self.progress.step, self.network
        if team.size() > 1:  # Without the label, the reconstruction's weights are not used.
            network = DistributedDataParallel(network, find_unused_parameters=not self.takes_label)
        trainer = self.make_trainer(
            self.hardware.device,
            train_data_loader=range(first, self.steps),
            network=network,
            optimizer=self.optimizer,
            loss_function=self.loss,
            prepare_batch=prepare_batch,
            inferer=self.forward,
            decollate=False,
            optim_set_to_none=True,
        )
        trainer.logger.setLevel(logging.CRITICAL)  # Ignite would repeat each error before it is raised.
        if self.clip_norm:
            clip = partial(nn.utils.clip_grad_norm_, list(self.network.parameters()), self.clip_norm)
            trainer.add_event_handler(IterationEvents.BACKWARD_COMPLETED, lambda: clip())
        self.saved_at = time.monotonic()
        name, is_quiet = self.folder.path.name, team.rank() > 0
        self.bar = tqdm(desc=name, total=self.steps, initial=first, unit="step", mininterval=1, disable=is_quiet)
        with self.bar, ExitStack() as stack:
            if not is_quiet:
                self.writer = stack.enter_context(SummaryWriter(self.folder.path / "tensorboard", purge_step=first + 1))
            trainer.add_event_handler(Events.ITERATION_COMPLETED, self.after_step, validate)
            trainer.run()

    def after_step(self, trainer: Engine, validate: Callable[[], float] | None) -> None:
        progress, output = self.progress, trainer.state.output
        progress.step += 1
        self.pending.append({"loss": output["loss"].detach()} | getattr(self.loss, "terms", {}))  # type: ignore[index,call-overload]
        trainer.state.output = None  # Frees this step's activations before the next ones are made.

        def is_due(interval: int) -> bool:
            return progress.step % max(interval, 1) == 0 or progress.step == self.steps

        validates = validate is not None and is_due(self.val_interval)
        saves = is_due(self.steps // 10) or self.is_long_since_saved()
        if (validates or saves) and team.size() > 1:
            # Each process has normalised its own last batch, and on unlike machines Soap finds unlike eigenvectors.
            for tensor in self.network.state_dict().values():
                torch.distributed.broadcast(tensor, 0)
        if validates or saves or is_due(min(self.steps // 100, 100)):
            self.log(self.mean_losses() | {"learning_rate": self.optimizer.param_groups[0]["lr"]})
        if validate and validates:
            self.judge(validate())
        if self.scheduler is not None and not self.needs_validation:
            self.scheduler.step()
        if saves or progress.stopped:
            self.save()
        self.bar.update()
        if progress.stopped:
            trainer.terminate()

    @team.once
    def is_long_since_saved(self) -> bool:
        return time.monotonic() - self.saved_at > CHECKPOINT_SECONDS

    def mean_losses(self) -> dict[str, float]:
        """The only place where the host waits for the losses."""
        means = {name: torch.stack([each[name] for each in self.pending]).mean().item() for name in self.pending[0]}
        self.pending.clear()
        everyones = team.from_each(means.copy)
        means = {name: sum(each[name] for each in everyones) / len(everyones) for name in means}
        self.require_finite(math.isfinite(means["loss"]), "loss is")
        self.bar.set_postfix(loss=f"{means['loss']:.3f}", refresh=False)
        return means

    def require_finite(self, is_finite: bool, what: str) -> None:
        if not is_finite:
            raise InputError(
                f"The {what} not finite by step {self.progress.step}; nothing from after that was saved. "
                "Try a lower --learning_rate or --precision fp32, in a new --output_dir."
            )

    def log(self, values: dict[str, float]) -> None:
        self.progress.history.append({"step": self.progress.step} | values)
        self.folder.tracker.log(values, self.progress.step)
        for name, value in values.items() if team.rank() == 0 else ():
            self.writer.add_scalar(name, value, self.progress.step)

    def judge(self, dice: float) -> None:
        progress = self.progress
        self.log({"validation_dice": dice})
        if self.needs_validation:
            self.scheduler.step(dice)
        if dice > progress.best_dice:
            progress.best_dice, progress.best_step = dice, progress.step
            progress.best_weights = deepcopy(self.network.state_dict())
        progress.stopped = 0 < self.early_stop <= progress.step - progress.best_step

    def parts(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer} | ({} if self.scheduler is None else {"scheduler": self.scheduler})

    @team.once
    def save(self) -> None:
        weights = self.network.state_dict()
        self.require_finite(
            bool(torch.stack([each.isfinite().all() for each in weights.values()]).all()), "weights are"
        )
        now = time.monotonic()
        self.progress.seconds += now - self.saved_at
        self.saved_at = now
        states = {name: part.state_dict() for name, part in self.parts().items()}
        self.writer.flush()
        save_tensors(self.folder.checkpoint, states | {"network": weights, "progress": vars(self.progress)})

    @team.once
    def last_checkpoint(self) -> dict | None:
        return load_tensors(self.folder.checkpoint) if self.folder.checkpoint.is_file() else None

    def resume(self, checkpoint: dict) -> None:
        load_weights(self.network, checkpoint["network"], self.folder.checkpoint)
        for name, part in self.parts().items():
            part.load_state_dict(checkpoint[name])
        for weight, state in self.optimizer.state.items():  # Fused optimisers assume the weight's own layout.
            for name, value in state.items():
                if isinstance(value, Tensor) and value.ndim > 1 and value.shape == weight.shape:
                    state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
        self.progress = Progress(**checkpoint["progress"])
        logger.info("Resuming %s at step %d of %d.", self.folder.path, self.progress.step, self.steps)
