"""``--tracking mlflow``: an MLflow run for each run folder, with its settings, curves and scores."""

import json
import re
import time
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from capsule_nets.workflows.config import Settings, build, parser_for
from capsule_transforms.errors import InputError


class Tracker:
    """Does nothing unless MONAI has put its tracking settings into the config."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.folder, self.run_id = folder, None
        self.is_on = "tracking_uri" in settings
        if self.is_on and not find_spec("mlflow"):
            raise InputError("--tracking mlflow needs MLflow. Run: pip install mlflow")
        names = {key: f"@{key}" for key in ("tracking_uri", "experiment_name", "run_name")}
        self.parser = parser_for(settings, tracker={"_target_": "MLFlowHandler"} | names)

    def open(self, parameters: Mapping[str, Any]) -> None:
        """A resumed run carries on in its MLflow run."""
        if not self.is_on:
            return
        handler = build(self.parser, "tracker")  # For MONAI's choice of server, and of where artifacts go.
        self.client, name = handler.client, handler.experiment_name
        found = self.client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self.client.create_experiment(name, handler.artifact_location)
        tags = {"folder": str(self.folder.resolve())}
        unfinished = self.client.search_runs([experiment], "attributes.status = 'RUNNING'")
        run = next((each for each in unfinished if tags.items() <= each.data.tags.items()), None)
        if run is None:
            run = self.client.create_run(experiment, tags=tags, run_name=handler.run_name or self.folder.name)
            for key, value in parameters.items():
                self.client.log_param(run.info.run_id, key, json.dumps(value)[:500])
        self.run_id = run.info.run_id

    def log(self, values: Mapping[str, float | None], step: int = 0) -> None:
        if self.run_id:
            from mlflow.entities import Metric

            now, known = int(1000 * time.time()), {k: value for k, value in values.items() if value is not None}
            metrics = [Metric(re.sub(r"[^\w -]", "_", name), value, now, step) for name, value in known.items()]
            self.client.log_batch(self.run_id, metrics)

    def finish(self, metrics: Mapping) -> None:
        """The report stays out: it shows the scans."""
        if self.run_id:
            by_class = {f"dice {label}": dice for label, dice in metrics.get("dice", {}).items()}
            self.log({"mean_dice": metrics.get("mean_dice")} | by_class)
            self.client.set_terminated(self.run_id)
