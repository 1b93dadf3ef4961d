"""Making a run folder a bundle that stands alone."""

from importlib.metadata import version
from typing import Any

import yaml

from capsule_nets.runs.components import Config
from capsule_nets.runs.plan import Plan
from capsule_nets.runs.stored import FORMAT_VERSION
from capsule_nets.settings import TEXT_KEYS, TrainSettings
from capsule_transforms.io.files import json_text

SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
ABOUT_WEIGHTS = ("data_source", "eval_metrics")  # Of the bundle that was trained from, and untrue of the run.
PLACES = {"bundle_root": None, "dataset_dir": None}
ANY_DEVICE = "$'cuda' if torch.cuda.is_available() else 'cpu'"
# What MONAI's evaluator and MONAI Label's stock app read. `run` takes the same steps, in less memory.
EVALUATOR: Config = {
    "dataset": {
        "_target_": "Dataset",
        "data": {
            "_target_": "capsule_nets.workflows.standard.list_scans",
            "bundle_root": "@bundle_root",
            "path": "@dataset_dir",
        },
        "transform": "@preprocessing",
    },
    "handlers": [
        {
            "_target_": "CheckpointLoader",
            "load_path": "$(@bundle_root or '.') + '/models/model.pt'",
            "load_dict": {"model": "@network_def"},
        },
        {
            "_target_": "capsule_nets.workflows.standard.MaskSaver",
            "bundle_root": "@bundle_root",
            "output_dir": "@output_dir",
        },
    ],
    "evaluator": {
        "_target_": "SupervisedEvaluator",
        "device": "@device",
        "val_data_loader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "network": "@network_def",
        "inferer": "@inferer",
        "postprocessing": "@postprocessing",
        "val_handlers": "@handlers",
    },
    "run_evaluator": "$@evaluator.run()",
}
COMMANDS = {
    "cross_validate": "Trains every fold with the train.yaml beside this file, and pools the scores.",
    "evaluate": "Scores the run in --bundle_root on the labelled people in --dataset_dir that it was not trained on.",
    "robustness": "Scores the run in --bundle_root, or several in --runs, on rotated and corrupted scans.",
    "capsules": "Draws the capsules of the run in --bundle_root, for the scan in --dataset_dir.",
}
CARD = """# A model trained with capsule-nets

It expects {channels} channel(s), and tells {classes} classes apart; `configs/plan.json` names them.
Its scores are in `report.html`. It is for research, not for diagnosis.

    python -m monai.bundle run --bundle_root . --config_file configs/inference.json \\
      --dataset_dir FILE_OR_FOLDER --output_dir masks
"""


def running(command: str) -> Config:
    return {"run": {"_target_": f"capsule_nets.workflows.{command}"}}


def inert(text: Any) -> Any:
    """Escape users' text. MONAI evaluates any in a config or its metadata that starts with one of three signs."""
    if isinstance(text, dict):
        return {key: inert(each) for key, each in text.items()}
    if isinstance(text, list):
        return [inert(each) for each in text]
    return " " + text if isinstance(text, str) and text.startswith(("$", "@", "%")) else text


def metadata(given: Config, plan: Plan) -> Config:
    def tensor(form: str, names: list[str]) -> Config:
        return {
            "type": "image",
            "format": form,
            "num_channels": len(names),
            "spatial_shape": plan.network_patch,
            "dtype": "float32",
            "value_range": [],
            "is_patch_data": True,
            "channel_def": {str(index): inert(name) for index, name in enumerate(names)},
        }

    ours = {"capsule-nets": version("capsule-nets")}
    return (
        {
            "schema": SCHEMA,
            "version": "0.1.0",
            "task": "Segmentation",
            "description": "",
            "authors": "",
            "copyright": "",
            "changelog": {given.get("version", "0.1.0"): "Trained with capsule-nets."},
        }
        | {key: value for key, value in given.items() if key not in ABOUT_WEIGHTS}
        | {f"{key}_version": version(name) for key, name in (("monai",) * 2, ("pytorch", "torch"), ("numpy",) * 2)}
        | {"required_packages_version": ours, "run_format_version": FORMAT_VERSION}
        | {
            "network_data_format": {
                "inputs": {"image": tensor("magnitude", plan.channels * plan.slices)},
                "outputs": {"pred": tensor("segmentation", list(plan.labels.values()))},
            }
        }
    )


def onnx_arguments(plan: Plan) -> Config:
    """Return the arguments for ``monai.bundle onnx_export --args_file``, from the bundle's folder."""
    axes = {axis: f"size_{axis}" for axis in (0, 2, 3, 4)[: 4 if plan.slice_axis is None else 3]}
    names = {
        "input_names": ["image"],
        "output_names": ["logits"],
        "dynamic_axes": {"image": axes, "logits": dict(axes)},
    }
    return {
        "net_id": "network_def",
        "config_file": "configs/inference.json",
        "meta_file": "configs/metadata.json",
        "ckpt_file": "models/model.pt",
        "filepath": "models/model.onnx",
        "use_trace": True,
        "converter_kwargs": names | {"dynamo": False},
    }


def command_configs(plan: Plan, has_capsules: bool) -> dict[str, str]:
    """Return the configs that depend on neither the recipe nor the weights."""
    configs = {"configs/onnx.yaml": yaml.safe_dump(onnx_arguments(plan), sort_keys=False)}
    for command in [name for name in COMMANDS if name != "capsules" or has_capsules]:
        entries = ({"fold": "all"} if command == "cross_validate" else {}) | running(command)
        configs[f"configs/{command}.yaml"] = f"# {COMMANDS[command]}\n{yaml.safe_dump(entries)}"
    return configs


def model_configs(model: Config, plan: Plan, about: Config, overlap: float) -> dict[str, str]:
    """Return the configs that go with the weights. ``model`` has the spelled-out network and pipeline."""
    options = PLACES | {"output_dir": "masks", "device": ANY_DEVICE, "overlap": overlap}
    return {
        "configs/plan.json": json_text(plan.as_json()),
        "configs/metadata.json": json_text(metadata(about, plan)),
        "configs/inference.json": json_text(options | model | EVALUATOR | running("predict")),
    }


def bundle_files(settings: TrainSettings, model: Config, plan: Plan, has_capsules: bool) -> dict[str, bytes | str]:
    """Return every file of the bundle but its weights."""
    given, shape = settings.as_json(), plan.network_shape()
    recipe = PLACES | {"device": "auto"} | given | {key: inert(given[key]) for key in TEXT_KEYS if key in given}
    recipe |= {key: f"@plan::{key}" for key in shape if given.get(key) is None} | {"plan": shape} | running("train")
    contents: dict[str, bytes | str] = {
        **model_configs(settings.imports | model, plan, settings.runner.get("_meta_", {}), settings.overlap),
        **command_configs(plan, has_capsules),
        "configs/train.yaml": yaml.safe_dump(recipe, sort_keys=False),
        "configs/train.json": json_text(recipe),  # monai.bundle.load reads only JSON.
        "docs/README.md": CARD.format(channels=len(plan.channels), classes=len(plan.labels)),
    }
    licence = settings.bundle_root / "LICENSE"
    return contents | ({"LICENSE": licence.read_bytes()} if licence.is_file() else {})
