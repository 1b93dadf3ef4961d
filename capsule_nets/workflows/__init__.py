"""The commands, as configs and Python call them, and :class:`Segmenter`, which uses a trained run.

Each name is imported when it is first used, so that segmenting loads no training or page code.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from capsule_nets.inference.segmenter import Segmenter as Segmenter

HOMES = {
    "Locator": "inference.locator",
    "Orienter": "inference.orienter",
    "Run": "runs.stored",
    "Segmentation": "inference.segmenter",
    "Segmenter": "inference.segmenter",
    "WindowInferer": "inference.windows",
    "capsules": "workflows.capsule_pictures",
    "check": "workflows.checking",
    "compare": "workflows.comparing",
    "cross_validate": "workflows.training",
    "evaluate": "workflows.evaluation",
    "one_cycle": "runs.migration",
    "predict": "workflows.prediction",
    "pretrain": "workflows.training",
    "robustness": "workflows.robustness_study",
    "score": "workflows.evaluation",
    "train": "workflows.training",
}
__all__ = list(HOMES)


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"capsule_nets.{HOMES[name]}"), name)
