"""The settings of each command. docs/options.md explains them. In a training, None leaves the choice to the plan."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any, Literal

from monai.bundle import ConfigParser
from pydantic import AfterValidator, BaseModel, ConfigDict, Field


def different(values: list) -> list:
    if len(set(values)) < len(values):
        raise ValueError
    return values


# A description completes the sentence "Set it to ...".
Whole = Annotated[int, Field(ge=0, description="a whole number")]
Count = Annotated[int, Field(gt=0, description="a whole number above 0")]
Number = Annotated[float, Field(ge=0, allow_inf_nan=False, description="a number, 0 or more")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, description="a number above 0")]
Fraction = Annotated[float, Field(ge=0, le=1, description="a number from 0 to 1")]
Flag = Annotated[bool, Field(description="true or false")]
Names = Annotated[list[str], Field(description="a list of names")]
Folder = Annotated[Path, Field(strict=False, description="a path")]
Axis = Annotated[Literal[0, 1, 2], Field(description="0, 1 or 2")]
Axes = Annotated[list[Axis], AfterValidator(different), Field(description="a list of different axes, such as [0]")]
Patch = Annotated[list[Count], Field(min_length=2, max_length=3, description="a list such as [64,64,64]")]
Spacing = Annotated[list[Positive], Field(min_length=3, max_length=3, description="a list such as [1,1,2.5]")]
Component = Annotated[dict[str, Any] | str, Field(description="an entry with a _target_; an object cannot be stored")]

TOLERANCE = 2.0  # Of the surface Dice, in millimetres or pixels.
PATH_KEYS = ("bundle_root", "dataset_dir", "output_dir", "pretrained", "start_from", "masks")
# Users' own words. MONAI's parser never sees them, since it would evaluate one that starts with $.
TEXT_KEYS = ("channels", "labels", "channel_suffixes", "label_suffix", "subject_pattern", "held_out", "split", "runs")
# These do not change a result. The data and any given weights are compared by content, not by path.
FREE_KEYS = {*PATH_KEYS, "create_dataset", "device", "memory_gb", "in_channels", "out_channels"}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True, protected_namespaces=())


class Settings(Strict):
    """What every command takes. A data set's overlay sets the second half."""

    bundle_root: Folder = Path()
    dataset_dir: Folder | None = None
    output_dir: Folder | None = None
    device: Annotated[str | int, Field(description="auto, cpu or cuda")] = "auto"
    precision: Annotated[Literal["auto", "fp32", "bf16"], Field(description="auto or fp32 or bf16")] = "auto"
    overlap: Annotated[float, Field(ge=0, le=0.95, description="a number from 0 to 0.95")] = 0.25
    variables: dict[str, Any] = {}  # A user's own entries, to which others refer.
    runner: dict[str, Any] = Field(default={}, exclude=True)  # What MONAI adds: the metadata, and tracking.

    create_dataset: Component | None = None  # Called with dataset_dir when that folder is missing.
    channels: Names | None = None
    labels: Annotated[dict, Field(description="a mapping from values to names")] | None = None
    label_aliases: Annotated[dict[Whole, Whole], Field(strict=False, description="a mapping of label values")] = {}
    channel_suffixes: Names = []
    label_suffix: str | None = None
    analyze_masks: Flag = False
    subject_pattern: str | None = None
    held_out: Names = []
    patch_sizes: dict[Literal["compact", "paper"], Patch] = Field(
        default={}, description="patches for compact and paper"
    )

    @property
    def imports(self) -> dict[str, Any]:
        return {key: value for key, value in self.variables.items() if key == "imports"}

    def entries(self, *left_out: str) -> dict[str, Any]:
        return self.model_dump(exclude={"variables", *left_out})

    def parser(self, **values: Any) -> ConfigParser:
        """Make a parser of these settings, with ``values`` in place of some."""
        own = self.entries(*TEXT_KEYS, *PATH_KEYS)
        paths = {key: str(path.absolute()) for key in PATH_KEYS if (path := getattr(self, key, None))}
        added = {key: value for key, value in self.runner.items() if key != "_meta_"}
        return ConfigParser(deepcopy(self.variables | added | own) | dict.fromkeys(PATH_KEYS) | paths | values)

    def as_json(self) -> dict[str, Any]:
        """Return the settings that decide the result, as a config."""
        own = self.entries(*FREE_KEYS)
        if "train" in own:
            own["train"]["dataset"]["data"] = []
            own["train"]["handlers"] = [each for each in own["train"]["handlers"] if is_json(each)]
        return json.loads(json.dumps(self.variables | own, default=str))


def is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError, ValueError:
        return False
    return True


class Cases(Strict):
    target: Literal["Dataset"] = Field("Dataset", alias="_target_", description="Dataset")
    data: list | str = []

    model_config = ConfigDict(serialize_by_alias=True)


class Loop(Strict):
    """The ``train`` entry."""

    dataset: Cases
    inferer: Component
    handlers: list
    trainer: dict[str, Any]


class TrainSettings(Settings):
    fold: Annotated[Whole | Literal["all"], Field(description="a fold's number, or all")] = 0
    folds: Annotated[int, Field(gt=1, description="a whole number above 1")] = 4
    split: str = "subject"
    seed: Whole = 0
    labelled_cases: Whole = 0
    labelled_people: Whole = 0
    start_from: Folder | None = None

    planner: Flag = True  # False keeps the scans' own resolution, and neither locates, mirrors nor cleans up.
    protocol: Annotated[Literal["compact", "paper"], Field(description="compact or paper")] = "compact"
    effort: Positive = 1.0
    minutes: Positive | None = None
    augment: Annotated[Annotated[float, Field(ge=0, le=3)] | bool, Field(description="false, or up to 3")] = 1.0
    max_steps: Count | None = None
    batch_size: Count | None = None
    spacing: Spacing | None = None
    patch_size: Patch | None = None
    spatial_dims: Annotated[Literal[2, 3], Field(description="2 or 3")] | None = None
    slices: Count | None = None
    slice_axis: Axis | None = None
    depth: Annotated[int, Field(ge=2, le=4, description="2, 3 or 4")] | None = None
    width: Annotated[int, Field(gt=0, multiple_of=8, description="a multiple of 8")] | None = None
    orient: Flag | None = None
    locate: Flag | None = None
    foreground_share: Fraction | None = None
    stretch: Annotated[float, Field(ge=1, description="a number, 1 or more")] | None = None
    ignore_zeros: Flag | None = None
    remove_stripes: Flag | None = None
    mirror_axes: Axes | None = None
    largest_component: Annotated[bool | list[Count], Field(description="true, false or label values")] | None = None
    in_channels: Count | None = None
    out_channels: Count | None = None

    learning_rate: Number
    locator_share: Fraction | None = None
    class_balance: Number = 0.0
    class_weights: Annotated[list[Number], Field(description="a number for each class")] | None = None
    clip_norm: Number = 1.0
    frozen_norm_share: Fraction = 0.0
    val_interval: Whole = 0
    early_stop: Whole = 0
    memory_gb: Number = 2.0
    tolerance: Positive = TOLERANCE
    pretrained: Folder | None = None
    pretrain_steps: Whole = 0
    unlabelled_share: Annotated[float, Field(ge=0, le=0.9, description="a number from 0 to 0.9")] = 0.0

    network_def: Component
    loss: Component
    optimizer: Component
    lr_scheduler: Component | None
    preprocessing: Component
    pose: Component | None
    augmentation: Component | None
    inferer: Component
    postprocessing: Component
    pretext_loss: Component | None = None
    train: Loop

    def entries(self, *left_out: str) -> dict[str, Any]:
        """Return the fields, with any handler objects as they are. Pydantic would take a dataclass apart."""
        entries = super().entries(*left_out)
        return entries | {"train": entries["train"] | {"handlers": list(self.train.handlers)}}


class ModelSettings(Settings):
    """What the commands that segment take. The components replace those of the run in ``bundle_root``."""

    ensemble: Annotated[bool | list[Folder], Field(description="true, false or a list of runs")] = False
    allow_unlike: Flag = False
    network_def: Component | None = None
    preprocessing: Component | None = None
    inferer: Component | None = None
    postprocessing: Component | None = None


class PredictSettings(ModelSettings):
    probabilities: Flag = False


class EvaluateSettings(ModelSettings):
    include_seen: Flag = False
    new_people: Flag = False
    tolerance: Positive = TOLERANCE


class CapsuleSettings(ModelSettings):
    atoms: Annotated[list[Whole], Field(description="a list such as [0,1,2]")] = [0, 1, 2, 3, 4, 5]
    nudges: Annotated[list[float], Field(description="a list such as [-0.2,0,0.2]")] = [-0.25, -0.125, 0, 0.125, 0.25]


class RobustnessSettings(Settings):
    runs: Annotated[dict[str, Folder] | list[Folder] | Folder, Field(description="a list of runs")] | None = None
    angles: list[Annotated[float, Field(ge=0, le=360)]] = Field(
        [15, 30, 45, 60, 75, 90], description="a list of degrees"
    )
    axes: Names = ["x", "y", "z", "all"]
    random_rotations: Whole = 0
    artifacts: Names = ["gibbs", "motion", "ghosting", "spike", "shading"]
    severities: list[Annotated[float, Field(ge=0, lt=2)]] = Field(
        [0.5, 1, 1.5], description="a list of numbers below 2"
    )
    sensitivity: Flag = True
    max_cases: Whole = 0
    seed: Whole = 0
    save_scans: Flag = False
    new_people: Flag = False


class ScoreSettings(Settings):
    masks: Folder
    tolerance: Positive = TOLERANCE
