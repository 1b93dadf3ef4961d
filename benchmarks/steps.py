"""Where a planned training step goes: cutting and augmenting the batch, the optimiser, and the network."""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from ignite.engine import Events
from timing import print_header, print_row

from capsule_nets.hardware import Hardware
from capsule_nets.training.recipe import Recipe
from capsule_nets.training.trainer import WARM_UP_STEPS, Trainer
from capsule_nets.workflows.commands import call
from capsule_nets.workflows.config import Given
from capsule_nets.workflows.training import checked_data, training_settings

STEPS, CASES = 40, 8


def measure(given: Given) -> list[str]:
    settings, seconds = training_settings(given), Counter[str]()
    data = checked_data(settings)
    cases = data.split(0).available
    recipe = Recipe.planned(data, cases, Hardware.choose("cpu", settings.precision), None)

    def timed(name: str, function: Callable) -> Callable:
        def run(*arguments: object) -> object:
            started = time.perf_counter()
            result = function(*arguments)
            seconds[name] += time.perf_counter() - started
            return result

        return run

    with TemporaryDirectory() as spill:
        trainer = Trainer(recipe.parser(max_steps=WARM_UP_STEPS + STEPS), recipe.hardware)
        patches = recipe.patches(recipe.prepare(cases[:CASES], recipe.store(Path(spill, "prepared"))))
        trainer.optimizer.step = timed("optimiser", trainer.optimizer.step)
        engine = trainer.engine(timed("batch", trainer.batches_of(patches)), is_rehearsal=True)

        @engine.on(Events.ITERATION_COMPLETED(once=WARM_UP_STEPS))
        def start() -> None:
            seconds.clear()
            seconds["start"] = time.perf_counter()

        engine.run()
    total, voxels = time.perf_counter() - seconds["start"], recipe.plan.batch_size * np.prod(recipe.plan.patch_size)
    shares = [f"{seconds[name] / total:.1%}" for name in ("batch", "optimiser")]
    return [f"{1e3 * total / STEPS:.0f}", f"{voxels * STEPS / total / 1e6:.2f}", *shares]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--models", nargs="+", default=["ucaps_3d"])
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    settings = {"pretrain_steps": 0, "precision": options.precision}
    rows = [
        [data.name, model, *call(measure, model, "train.yaml", (), settings | {"dataset_dir": data})]
        for data in options.data
        for model in options.models
    ]
    print_header("Data", "Model", "Step ms", "Million voxels a second", "Batch", "Optimiser")
    for row in rows:
        print_row(*row)
