"""One step of training, as MONAI's ``SupervisedTrainer`` takes it."""

import inspect
import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.bundle import ConfigParser
from monai.engines import IterationEvents, SupervisedTrainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau

from capsule_nets.hardware import Hardware
from capsule_nets.losses import CapsuleLoss
from capsule_nets.nets.base import CapsuleNetwork
from capsule_nets.ops.convolution import make_safe
from capsule_nets.runs.components import build
from capsule_nets.training.processes import rank, world_size
from capsule_transforms.errors import InputError

BATCH_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d)
Batches = Callable[[int], tuple[Tensor, Tensor]]  # From a step's number to its inputs and targets.
# The trainer's arguments that other entries of the config decide.
DECIDED = {"device", "train_data_loader", "network", "optimizer", "loss_function", "prepare_batch", "inferer"}
DECIDED |= {"epoch_length", "decollate", "optim_set_to_none", "amp"}
WARM_UP_STEPS, TIMED_STEPS, TIMING_SECONDS = 10, 20, 4


def seed_step(seed: int, step: int, device: torch.device) -> None:
    """Reseed torch at every step, which leaves no random state to store."""
    value = int(np.random.SeedSequence([seed, 2, step]).generate_state(1)[0])
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(value)


def seeded(parser: ConfigParser, key: str) -> Any:
    torch.manual_seed(parser["seed"])
    return build(parser, key)


def class_indices(label: Tensor) -> Tensor:
    return label.max(1, keepdim=True).indices if label.shape[1] > 1 else label


class Trainer:
    """The network, loss, optimiser and schedule of a config."""

    def __init__(self, parser: ConfigParser, hardware: Hardware) -> None:
        self.parser, self.hardware = parser, hardware
        self.seed, self.steps, self.clip_norm = (parser[key] for key in ("seed", "max_steps", "clip_norm"))
        self.network: nn.Module = hardware.place(seeded(parser, "network_def"))
        if hardware.bf16 and not isinstance(self.network, CapsuleNetwork):
            make_safe(self.network)
        self.loss, self.optimizer, self.scheduler = (
            build(parser, key) for key in ("loss", "optimizer", "lr_scheduler")
        )
        if isinstance(self.loss, nn.Module):
            self.loss.to(hardware.device)
        self.frozen_from = self.steps * (1 - parser["frozen_norm_share"])
        self.batch_norms = [each for each in self.network.modules() if isinstance(each, BATCH_NORMS)]
        self.waits_for_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
        if (self.waits_for_plateau or parser["early_stop"]) and not parser["val_interval"]:
            raise InputError("A plateau schedule and early_stop need validation. Set --val_interval.")
        if decided := sorted(DECIDED & parser["train::trainer"].keys()):
            raise InputError(f"train::trainer::{decided[0]} would be ignored: other settings decide it. Remove it.")
        self.takes_fractions = isinstance(self.loss, CapsuleLoss)
        # Only a loss that knows capsules can use more than the logits.
        self.takes_label = "label" in inspect.signature(self.network.forward).parameters and hasattr(self.loss, "terms")
        accepted = {*inspect.signature(SupervisedTrainer).parameters, "_target_", "_mode_"}
        if parser["train::trainer::_target_"] == "SupervisedTrainer" and (
            odd := parser["train::trainer"].keys() - accepted
        ):
            raise InputError(f"There is no setting --train::trainer::{min(odd)} here. Remove it.")
        self.make_engine, self.inferer = build(parser, "train::trainer"), build(parser, "train::inferer")

    def batches_of(self, patches: Callable[[int], dict[str, Tensor]]) -> Batches:
        def batch(step: int) -> tuple[Tensor, Tensor]:
            drawn = patches(step)
            return drawn["image"], drawn["label"] if self.takes_fractions else class_indices(drawn["label"])

        return batch

    def engine(self, batches: Batches, first: int = 0, *, is_rehearsal: bool = False) -> Any:
        """Make the engine that takes the steps from ``first`` on. A rehearsal has no handlers and no other process."""

        def prepare_batch(step: int, *_: Any) -> tuple:
            draw = step * world_size() + rank()
            seed_step(self.seed, draw, self.hardware.device)
            inputs, target = batches(draw)
            if step >= self.frozen_from:  # Augmented batches differ too much to stand for all scans.
                frozen.extend(self.batch_norms[len(frozen) :])
            return inputs, target, (class_indices(target),) if self.takes_label else (), {}

        def forward(image: Tensor, network: nn.Module, *label: Tensor) -> Any:
            for layer in frozen:
                layer.eval()
            with self.hardware.autocast():
                output = self.inferer(image, network, *label)
            return output.float() if isinstance(output, Tensor) else output

        network, frozen = self.network, list[nn.Module]()
        if world_size() > 1 and not is_rehearsal:  # Without the label, the reconstruction's weights are not used.
            network = DistributedDataParallel(network, find_unused_parameters=not self.takes_label)
        engine = self.make_engine(
            self.hardware.device,
            train_data_loader=range(first, self.steps),
            epoch_length=self.steps,
            network=network,
            optimizer=self.optimizer,
            loss_function=self.loss,
            prepare_batch=prepare_batch,
            inferer=forward,
            decollate=False,
            optim_set_to_none=True,
            **({"train_handlers": None} if is_rehearsal else {}),
        )
        engine.state.iteration = first
        engine.logger.setLevel(logging.CRITICAL)  # Ignite would repeat each error before it is raised.
        if self.clip_norm:
            weights = list(self.network.parameters())
            engine.on(IterationEvents.BACKWARD_COMPLETED)(lambda: nn.utils.clip_grad_norm_(weights, self.clip_norm))
        return engine

    def seconds_a_step(self, batches: Batches) -> float:
        """Time some steps, which spoils this trainer's weights."""
        engine, times = self.engine(batches, is_rehearsal=True), []

        @engine.on(Events.ITERATION_COMPLETED)
        def note() -> None:
            float(engine.state.output["loss"].detach())  # Waits for the device.
            times.append(time.perf_counter())
            if len(times) > WARM_UP_STEPS + TIMED_STEPS or (len(times) > 3 and times[-1] - times[0] > TIMING_SECONDS):
                engine.terminate()

        engine.run()
        # The first steps also compile kernels and start the optimiser.
        return float(np.mean(np.diff(times)[min(WARM_UP_STEPS, len(times) // 2) :]))
