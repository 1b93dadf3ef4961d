"""What the bundles run, and :class:`Segmenter`, which uses a run folder from Python."""

from capsule_nets.workflows.capsule_pages import capsules
from capsule_nets.workflows.engine import one_cycle
from capsule_nets.workflows.inference import evaluate, predict
from capsule_nets.workflows.inferer import WindowInferer
from capsule_nets.workflows.pretraining import pretrain
from capsule_nets.workflows.robustness import robustness
from capsule_nets.workflows.segmenter import Segmenter
from capsule_nets.workflows.training import cross_validate, train

__all__ = [
    "Segmenter",
    "WindowInferer",
    "capsules",
    "cross_validate",
    "evaluate",
    "one_cycle",
    "predict",
    "pretrain",
    "robustness",
    "train",
]
