"""``--tracking mlflow``: MONAI's handler, with an MLflow run for each run folder."""

import json
import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ignite.engine import Engine
from monai.handlers import MLFlowHandler

from capsule_nets.runs.components import build
from capsule_nets.settings import TrainSettings
from capsule_transforms.errors import InputError


def mlflow_handler(settings: TrainSettings, folder: Path, **logging: Callable) -> Any:
    """Return None unless MONAI has put its tracking settings into the config."""
    if "tracking_uri" not in settings.runner:
        return None
    if not find_spec("mlflow"):
        raise InputError("--tracking mlflow needs MLflow. Run: pip install mlflow")
    uri, experiment, name = (build(settings.parser(), key) for key in ("tracking_uri", "experiment_name", "run_name"))
    # The handler carries on in the unfinished run of this name, so the name must tell the folders apart.
    return MLFlowHandler(
        uri,
        epoch_log=False,
        experiment_name=experiment,
        run_name=f"{name} {folder}" if name else str(folder),
        experiment_param={key: json.dumps(value)[:500] for key, value in settings.as_json().items()},
        optimizer_param_names=(),
        **logging,  # type: ignore[arg-type]
    )


def log_scores(settings: TrainSettings, folder: Path, metrics: Mapping) -> None:
    """Add the Dice to the folder's MLflow run, and end that. The report stays out: it shows the scans."""
    if handler := mlflow_handler(settings, folder):
        handler.default_tracking_params = []
        handler.start(Engine(lambda *_: None))
        scores = {"mean_dice": metrics["mean_dice"]} | {f"dice {name}": dice for name, dice in metrics["dice"].items()}
        for name, value in scores.items():
            if value is not None:
                handler.client.log_metric(handler.cur_run.info.run_id, re.sub(r"[^\w -]", "_", name), value)
        handler.close()
