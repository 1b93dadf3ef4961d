"""Making a run folder a bundle that stands alone."""

import json
from importlib.metadata import version
from pathlib import Path

import yaml
from torch import nn

from capsule_nets.workflows import team
from capsule_nets.workflows.config import PATH_KEYS, TRACKING_KEYS, Settings, defaults
from capsule_nets.workflows.run_folder import FORMAT_VERSION, save_tensors
from capsule_transforms.files import write_atomically, write_json
from capsule_transforms.plan import Plan

SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
ABOUT_WEIGHTS = ("data_source", "eval_metrics")  # Of the bundle that was trained from, and untrue of the run.
PLACES = {"bundle_root": None, "dataset_dir": None}
ANY_DEVICE = "$'cuda' if torch.cuda.is_available() else 'cpu'"
CARD = """# A model trained with capsule-nets

It expects {channels} channel(s), and tells {classes} classes apart; `configs/plan.json` names them.
Its scores are in `report.html`. It is for research, not for diagnosis.

    python -m monai.bundle run --bundle_root . --config_file configs/inference.json \\
      --dataset_dir FILE_OR_FOLDER --output_dir masks
"""


def running(command: str) -> Settings:
    return {"run": {"_target_": f"capsule_nets.workflows.{command}"}}


def inert(name: str) -> str:
    """MONAI evaluates any text in a config or its metadata that starts with one of these signs."""
    return " " + name if name.startswith(("$", "@", "%")) else name


def metadata(given: Settings, plan: Plan) -> Settings:
    patch = [size for axis, size in enumerate(plan.patch_size) if axis != plan.slice_axis]

    def tensor(form: str, names: list[str]) -> Settings:
        return {
            "type": "image",
            "format": form,
            "num_channels": len(names),
            "spatial_shape": patch,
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


def onnx_arguments(plan: Plan) -> Settings:
    """For ``monai.bundle onnx_export --args_file``, from the bundle's folder."""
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


@team.once
def write_bundle(folder: Path, settings: Settings, inference: Settings, plan: Plan, network: nn.Module) -> None:
    """``inference`` has the spelled-out ``network_def`` and ``inferer``."""
    configs = folder / "configs"
    plan.save(configs / "plan.json")
    write_json(configs / "metadata.json", metadata(settings.get("_meta_", {}), plan))
    imports = {"imports": settings["imports"]} if "imports" in settings else {}
    options = PLACES | {"output_dir": "masks", "device": ANY_DEVICE, "overlap": settings["overlap"]}
    write_json(configs / "inference.json", imports | options | inference | defaults("standard") | running("predict"))

    # The recipe, to train on other data. monai.bundle.load builds the network from it, and reads only JSON.
    left_out = (*PATH_KEYS, *TRACKING_KEYS, "_meta_", "create_dataset")
    recipe = PLACES | {key: value for key, value in settings.items() if key not in left_out} | {"device": "auto"}
    recipe["train"] = settings["train"] | {"dataset": defaults("training")["train"]["dataset"]}
    recipe |= {"in_channels": plan.in_channels, "out_channels": len(plan.labels)} | running("train")
    channels = {
        key: settings["network_def"][key] for key in ("in_channels", "out_channels") if key in settings["network_def"]
    }
    recipe = json.loads(json.dumps(recipe | {"network_def": inference["network_def"] | channels}, default=repr))
    write_json(configs / "train.json", recipe)
    write_atomically(configs / "train.yaml", yaml.safe_dump(recipe, sort_keys=False))
    write_atomically(configs / "cross_validate.yaml", yaml.safe_dump({"fold": "all"} | running("cross_validate")))
    for command in ("evaluate", "robustness", *["capsules"] * hasattr(network, "class_layer")):
        write_atomically(configs / f"{command}.yaml", yaml.safe_dump(running(command)))
    write_atomically(configs / "onnx.yaml", yaml.safe_dump(onnx_arguments(plan), sort_keys=False))
    write_atomically(folder / "docs/README.md", CARD.format(channels=len(plan.channels), classes=len(plan.labels)))
    if (licence := Path(settings["bundle_root"], "LICENSE")).is_file():
        write_atomically(folder / "LICENSE", licence.read_bytes())
    save_tensors(folder / "models/model.pt", {name: tensor.cpu() for name, tensor in network.state_dict().items()})
