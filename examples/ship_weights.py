"""Put a finished run's model into a bundle: python examples/ship_weights.py runs/a/fold_0 bundles/ucaps_3d"""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from capsule_nets.workflows.bundle import write_bundle
from capsule_nets.workflows.config import defaults
from capsule_nets.workflows.hardware import Hardware
from capsule_nets.workflows.run_folder import FORMAT_VERSION, read_record
from capsule_nets.workflows.segmenter import Model, stored_settings
from capsule_transforms.files import read_json, write_json

FILES = (
    "models/model.pt",
    "configs/onnx.yaml",
    *(f"configs/{name}.json" for name in ("inference", "metadata", "plan", "train")),
)
MOST_WEIGHTS_IN_FP32 = 2_000_000  # All bundles together must stay under 25 MB.


def ship(run: Path, bundle: Path, data_source: str) -> None:
    model, record = Model.load(run, Hardware.choose("cpu")), read_record(run)
    if sum(each.numel() for each in model.network.parameters()) > MOST_WEIGHTS_IN_FP32:
        for weight in model.network.parameters():  # Running variances would overflow.
            weight.data = weight.data.half()
    settings = defaults("common", "data", "training") | record["settings"] | {"bundle_root": bundle}
    inference = {key: stored_settings(run)[key] for key in ("network_def", "inferer")}
    settings["_meta_"] = read_json(bundle / "configs/metadata.json")
    (bundle / "models").mkdir(exist_ok=True)
    with TemporaryDirectory() as folder:
        write_bundle(Path(folder), settings, inference, model.plan, model.network)
        for name in FILES:
            shutil.copy(Path(folder, name), bundle / name)
    about = {"data_source": data_source, "eval_metrics": {"mean_dice": read_json(run / "metrics.json")["mean_dice"]}}
    write_json(bundle / "configs/metadata.json", read_json(bundle / "configs/metadata.json") | about)
    write_json(
        bundle / "run.json", {"format_version": FORMAT_VERSION, "command": "ship_weights", "seen": record["seen"]}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument(
        "--data_source",
        default="Medical Segmentation Decathlon, Hippocampus. Vanderbilt University Medical Center, CC-BY-SA 4.0",
    )
    ship(**vars(parser.parse_args()))
