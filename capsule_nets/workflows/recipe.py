"""From a bundle's training config to a network that is known to fit the data."""

from collections.abc import Sequence
from pathlib import Path

import torch
from monai.bundle import ConfigParser
from torch import nn

from capsule_nets.workflows.config import Settings, build, defaults, is_whole, parser_for, root_cause, settle
from capsule_nets.workflows.hardware import Hardware, reuse_freed_memory
from capsule_nets.workflows.inferer import STRETCH_STEP
from capsule_nets.workflows.segmenter import stored_settings
from capsule_nets.workflows.study import Study
from capsule_transforms.errors import InputError
from capsule_transforms.patches import Patches, prepare_cases
from capsule_transforms.plan import Plan, class_weights
from capsule_transforms.survey import Facts

REQUIRED = ("network_def", "loss", "optimizer", "max_steps", "batch_size", "learning_rate")


def training_settings(given: Settings, config_folder: Path, output_suffix: str = "") -> tuple[Settings, Hardware]:
    """A config such as cross_validate.yaml builds on the train.yaml beside it."""
    recipe = config_folder / "train.yaml"
    below = ConfigParser.load_config_file(recipe) if recipe.is_file() else {}
    # train.yaml's channel counts are those of the bundle's own weights. A training takes them from its data.
    from_data = {key: None for key in ("in_channels", "out_channels") if (below | given).get(key) == below.get(key)}
    settings = settle(below | given | from_data, defaults("common", "data", "training"), config_folder)
    if missing := [key for key in REQUIRED if settings[key] is None]:
        raise InputError(f"The config sets no {missing[0]}. Put a bundle's train.yaml first in --config_file.")
    loop = settings["train"]
    if not is_whole(epochs := loop["trainer"]["max_epochs"], 1):
        raise InputError(f"max_epochs is {epochs!r}. Set it to a whole number above 0; each epoch is max_steps steps.")
    settings["max_steps"] *= epochs
    loop["trainer"]["max_epochs"] = 1
    if "tracking_uri" in settings:  # The run folder's tracker takes its place, and logs the scores too.
        loop["handlers"] = [each for each in loop["handlers"] if each.get("_target_") != "MLFlowHandler"]
    if start := settings["start_from"]:
        settings |= {"network_def": stored_settings(Path(start))["network_def"], "pretrain_steps": 0}
    settings["output_dir"] = (
        settings["output_dir"] or f"runs/{Path(settings['bundle_root']).resolve().name}{output_suffix}"
    )
    reuse_freed_memory()
    return settings, Hardware.choose(settings["device"], settings["precision"])


def recipe_parser(study: Study, facts: Sequence[Facts], plan: Plan, **values: object) -> ConfigParser:
    """The config with what the data decides filled in. What it builds next starts from the seed."""
    settings = study.settings
    found = {"in_channels": plan.in_channels, "out_channels": len(plan.labels)}
    for key, value in found.items():
        if settings[key] not in (None, value) and (key == "in_channels" or study.labelled):
            raise InputError(f"{key} is {settings[key]}, but the data needs {value}. Set --{key} {value}.")
    weights = settings["class_weights"] or class_weights(
        facts, plan.labels, plan.label_aliases, settings["class_balance"]
    )
    if len(weights) != len(plan.labels):
        raise InputError(f"There are {len(plan.labels)} classes with the background. Give as many --class_weights.")
    torch.manual_seed(settings["seed"])
    return parser_for(settings, class_weights=weights, **found, **values)


def output_shape(network: nn.Module, shape: Sequence[int], hardware: Hardware) -> tuple[int, ...] | str:
    """Or what went wrong."""
    try:
        with torch.no_grad(), hardware.autocast():
            return tuple(network.eval()(torch.zeros(1, *shape, device=hardware.device)).shape[1:])
    except (RuntimeError, ValueError, AttributeError, IndexError, AssertionError) as error:
        return root_cause(error)


def checked_inferer(network: nn.Module, plan: Plan, hardware: Hardware, stretch: float) -> Settings:
    """Try the network on a patch before any training, and give the config of the inferer that suits it."""
    patch = [size for axis, size in enumerate(plan.patch_size) if axis != plan.slice_axis]
    wanted = (len(plan.labels), *patch)
    if (found := output_shape(network, (plan.in_channels, *patch), hardware)) != wanted:
        raise InputError(
            f"network_def should map {(plan.in_channels, *patch)} to {wanted}, but gives: {found}. Set its in_channels "
            f"to {plan.in_channels} and its out_channels to {wanted[0]}, and check --spatial_dims and --patch_size."
        )
    # Some of MONAI's networks take only one size, or only multiples of 16 or 32.
    odd = [size + STRETCH_STEP for size in patch]
    takes_any_size = type(network).__module__.startswith("capsule_nets.") or (
        output_shape(network, (plan.in_channels, *odd), hardware) == (wanted[0], *odd)
    )
    return {
        "_target_": "capsule_nets.workflows.WindowInferer",
        "patch_size": plan.patch_size,
        "slice_axis": plan.slice_axis,
        "slices": plan.slices,
        "overlap": "@overlap",
        "mirror_axes": list(plan.mirror_axes),
        "stretch": stretch if takes_any_size else 1.0,
    }


def make_patches(parser: ConfigParser, facts: Sequence[Facts], plan: Plan, hardware: Hardware, spill: Path) -> Patches:
    augmentation, pose = build(parser, "augmentation"), build(parser, "pose")
    cases = prepare_cases([each.case for each in facts], plan, hardware.device, spill, parser["memory_gb"] * 1e9)
    batch_size, seed, share = (parser[key] for key in ("batch_size", "seed", "foreground_share"))
    return Patches(cases, plan, batch_size, hardware.device, seed, share, augmentation, pose)
