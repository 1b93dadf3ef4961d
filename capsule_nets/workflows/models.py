"""The settings and the models of a command that segments."""

from pathlib import Path

from capsule_nets.hardware import Hardware
from capsule_nets.inference.model import Model
from capsule_nets.inference.segmenter import Segmenter
from capsule_nets.runs.bundle import EVALUATOR
from capsule_nets.runs.components import MODEL_KEYS
from capsule_nets.runs.stored import Run, find_model
from capsule_nets.settings import ModelSettings, TrainSettings
from capsule_nets.workflows.config import Given, read_config, validate
from capsule_transforms.errors import InputError


def model_settings[Kind: ModelSettings](kind: type[Kind], given: Given) -> Kind:
    """Keep those of the model's entries that differ from the inference.json beside them. The run knows the rest."""
    entries = dict(given.entries)
    if "optimizer" in entries:  # MONAI's habit is train.yaml, then evaluate.yaml.
        recipe = read_config(given.folder / "train.yaml")
        only_training = {"plan", *TrainSettings.model_fields.keys() - kind.model_fields.keys()}
        entries = {
            k: v for k, v in entries.items() if k not in only_training and (k not in MODEL_KEYS or v != recipe.get(k))
        }
    beside = read_config(given.folder / "inference.json") if (given.folder / "inference.json").is_file() else {}
    for key in EVALUATOR.keys() & entries.keys():
        if entries.pop(key) != EVALUATOR[key]:
            raise InputError(f"{key} is changed, but only the evaluator reads it. Run it with --run_id run_evaluator.")
    entries = {
        key: value for key, value in entries.items() if key not in (*MODEL_KEYS, "overlap") or value != beside.get(key)
    }
    settings = validate(kind, Given(entries, given.folder))
    is_elsewhere = settings.bundle_root.resolve() != given.folder.resolve().parent
    if (changed := [key for key in MODEL_KEYS if getattr(settings, key)]) and (settings.ensemble or is_elsewhere):
        raise InputError(f"{changed[0]} is changed, but it describes another model. Use that run's own inference.json.")
    if "capsule_nets.workflows.standard" in str([settings.preprocessing, settings.postprocessing]):
        raise InputError("This run's pipeline is from an earlier release, and is one step. Replace the whole list.")
    return settings


def load_models(settings: ModelSettings, *, allow_unlike: bool = False) -> tuple[list[Run], Segmenter]:
    hardware, runs = Hardware.choose(settings.device, settings.precision), [Run(settings.bundle_root)]
    if isinstance(settings.ensemble, list):
        runs = [Run(find_model(Path(path))) for path in settings.ensemble] or runs
    elif settings.ensemble and not (runs := runs[0].folds):
        root = settings.bundle_root
        raise InputError(f"{root} has no folds. Give a cross-validation's folder, or --ensemble \"['RUN', 'RUN']\".")
    changed = {key: getattr(settings, key) for key in settings.model_fields_set & {*MODEL_KEYS, "overlap"}}
    models = [Model.load(run.path, hardware, settings.variables | changed) for run in runs]
    return runs, Segmenter(models, settings.allow_unlike or allow_unlike)
