"""``capsule-nets``: short forms of the bundles' commands, which call the same functions, and a few of its own."""

import argparse
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from capsule_nets import workflows
from capsule_nets.demo import demo
from capsule_nets.label.install import install as install_monai_label
from capsule_nets.runs.stored import bundles_folder, find_model
from capsule_nets.settings import PATH_KEYS
from capsule_nets.workflows.commands import TYPED_KEYS, exiting_on_mistakes
from capsule_transforms.errors import InputError

ANY_OPTION = "Any other option of docs/options.md may follow, as in --fold 2 or --patch_size [64,64,64]."
LISTS_OF_NAMES = ("channels", "channel_suffixes", "held_out", "ensemble", "labels")


def further_options(words: Sequence[str]) -> dict[str, Any]:
    """Read ``--key value`` pairs. Paths and names stay as they were typed, and a lone ``--key`` is true."""
    pairs: list[list[str]] = []
    for word in words:
        if word.startswith("--"):
            pairs.append(word[2:].split("=", 1))
        elif pairs and len(pairs[-1]) == 1:
            pairs[-1].append(word)
        else:
            raise InputError(f"{word} belongs to no option. Write a list in one piece, as in [64,64,64].")
    options = {}
    for key, text, *_ in ([key.replace("-", "_"), *rest, "true"] for key, *rest in pairs):
        try:
            loader = yaml.BaseLoader if key in LISTS_OF_NAMES else yaml.SafeLoader  # A name such as 007 is no number.
            is_text = key in TYPED_KEYS or text.startswith(("@", "$"))
            options[key] = Path(text) if key in PATH_KEYS else text if is_text else yaml.load(text, loader)
        except yaml.YAMLError as error:
            raise InputError(
                f"--{key} {text} cannot be read. Put names with signs in quotes, as in \"['a#1']\"."
            ) from error
    return options


def copy(destination: Path) -> None:
    if destination.exists():
        raise InputError(f"{destination} exists. Name a new folder.")
    shutil.copytree(bundles_folder(), destination, ignore=shutil.ignore_patterns("__*"))
    print(f"Copied the bundles to {destination}.")


def label(model: Path | None, studies: Path | None, labels: list[str] | None, install: bool, **options: Any) -> None:
    if install:
        install_monai_label()
        if not studies:
            return
    if not (model or labels) or not studies:
        raise InputError(
            "Name a run or a bundle, or the classes with --labels; and set --studies to your scans' folder."
        )
    if not find_spec("monailabel"):
        raise InputError("MONAI Label is not installed. Run: capsule-nets label --install")
    from capsule_nets.label.server import serve

    serve(find_model(model or "ucaps_3d"), studies, labels, **options)


def add_workflows(commands: Any) -> None:
    def add(name: str, about: str, output: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about, epilog=ANY_OPTION, allow_abbrev=False)
        command.add_argument("--output", "--output_dir", dest="output_dir", metavar="FOLDER", help=f"default: {output}")
        command.set_defaults(workflow=name.replace("-", "_"))
        return command

    trainings = {
        "check": ("read a data set, and show its problems, people, plan and cost; train nothing", "check"),
        "train": ("train on all folds but one, and score that one", "runs/MODEL"),
        "cross-validate": ("train every fold, and pool the scores", "runs/MODEL_cv"),
    }
    for name, texts in trainings.items():
        command = add(name, *texts)
        command.add_argument("dataset_dir", metavar="DATA", help="a folder of labelled scans")
        command.add_argument(
            "--model", dest="source", metavar="MODEL", help="a bundle's name or folder (default: ucaps_3d)"
        )
        command.add_argument(
            "--recipe", action="append", help="an overlay's name or file, such as best; may be repeated"
        )
        command.add_argument("--minutes", type=float, help="the time to spend on a fold, in place of the planned steps")
    for name, about, output in (
        ("predict", "segment scans, and list their volumes", "masks"),
        ("evaluate", "score a model on labelled people that are new to it", "evaluation"),
    ):
        command = add(name, about, output)
        command.add_argument("source", metavar="MODEL", help="a run, a bundle, or a name such as ucaps_3d")
        command.add_argument("dataset_dir", metavar="SCANS", help="a scan, or a folder of them")
    command = add("score", "score any tool's masks against a data set's labels", "scores")
    command.add_argument("source", metavar="MASKS", help="a folder of masks, named after their cases")
    command.add_argument("dataset_dir", metavar="DATA", help="a folder of labelled scans")
    command.add_argument("--tolerance", type=float, help="of the surface Dice, in mm or pixels (default: 2)")
    command.add_argument("--recipe", action="append", help="a data set's overlay, such as iseg")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="capsule-nets")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_workflows(commands)
    command = commands.add_parser("compare", help="tabulate runs or scored folders, with paired differences")
    command.add_argument("runs", nargs="+", metavar="RUN", help="the others are compared with the first")
    command.add_argument("--output", dest="output_dir", metavar="FOLDER", default="comparison")
    command.add_argument("--common_cases", "--common-cases", action="store_true", help="use the cases that all have")
    command.set_defaults(command=lambda runs, **options: workflows.compare(*runs, **options))
    command = commands.add_parser("demo", help="train 3D-UCaps, segment a scan and write a report")
    command.add_argument("--data", type=Path, help="a labelled data set, in place of the built-in phantom")
    command.add_argument("--output", type=Path, help="the run's folder (default: runs/demo)")
    command.set_defaults(command=demo)
    command = commands.add_parser("copy", help="copy the bundles and data set overlays out of the package")
    command.add_argument("destination", type=Path, nargs="?", default=Path("bundles"))
    command.set_defaults(command=copy)
    command = commands.add_parser("label", help="serve a model to 3D Slicer and other MONAI Label clients")
    command.add_argument("model", type=Path, nargs="?", help="a run's folder, a bundle's, or a name such as ucaps_3d")
    command.add_argument("--studies", type=Path, help="the folder of scans; submitted labels go to labels/final in it")
    command.add_argument("--labels", nargs="+", metavar="NAME", help="start with no weights, and these classes")
    command.add_argument("--output", type=Path, help="for fine-tuned versions (default: models/MODEL in the studies)")
    command.add_argument("--host", default="127.0.0.1")
    command.add_argument("--port", type=int, default=8000)
    command.add_argument("--device", default="auto")
    command.add_argument("--install", action="store_true", help="install MONAI Label into this environment")
    command.set_defaults(command=label)
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser, words = make_parser(), sys.argv[1:] if arguments is None else arguments
    # argparse would take the value of an option that it does not know for a folder, so those are set aside first.
    known = {"--help", "--output", "--output_dir", "--model", "--recipe", "--minutes", "--tolerance"}
    is_open = words[:1] and words[0] in ("check", "train", "cross-validate", "predict", "evaluate", "score")
    own, others, owner = list[str](), list[str](), None
    for word in words:
        if word.startswith("--"):
            owner = others if is_open and word.split("=")[0] not in known else own
        (owner if owner is not None else own).append(word)
        owner = owner if word.startswith("--") and "=" not in word else None
    options = vars(parser.parse_args(own))
    with exiting_on_mistakes():
        if "command" in options:
            options.pop("command")(**options)
            return
        options = {key: value for key, value in options.items() if value is not None} | further_options(others)
        source = options.pop("source", None) or "ucaps_3d"
        getattr(workflows, options.pop("workflow"))(source, **options)
