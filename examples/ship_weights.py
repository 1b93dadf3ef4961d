"""Put a finished run's model into a bundle: python examples/ship_weights.py runs/a/fold_0 bundles/ucaps_3d"""

import argparse
from pathlib import Path

from capsule_nets.runs.bundle import model_configs
from capsule_nets.runs.components import MODEL_KEYS
from capsule_nets.runs.stored import FORMAT_VERSION, Run, read_record
from capsule_transforms.io.files import json_text, read_json, write_atomically, write_json


def ship(run: Path, bundle: Path, data_source: str) -> None:
    """Afterwards run `make bundles`, and rewrite the model card."""
    source = Run(run)
    config = source.inference
    about = read_json(bundle / "configs/metadata.json")
    contents = model_configs({key: config[key] for key in MODEL_KEYS}, source.plan, about, config["overlap"])
    record = {"format_version": FORMAT_VERSION, "command": "ship_weights"}
    record |= {key: value for key, value in read_record(run).items() if key.startswith("seen")}
    contents["run.json"] = json_text(record)
    for name, text in contents.items():
        write_atomically(bundle / name, text)
    for path in source.weights.parent.glob("*.pt"):
        write_atomically(bundle / "models" / path.name, path.read_bytes())
    scores = {"data_source": data_source, "eval_metrics": {"mean_dice": source.metrics["mean_dice"]}}
    write_json(bundle / "configs/metadata.json", read_json(bundle / "configs/metadata.json") | scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument(
        "--data_source",
        default="Medical Segmentation Decathlon, Hippocampus. Vanderbilt University Medical Center, CC-BY-SA 4.0",
    )
    ship(**vars(parser.parse_args()))
