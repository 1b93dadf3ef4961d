"""Starting from the weights of another run."""

import logging

from torch import nn

from capsule_nets.runs.plan import Plan
from capsule_nets.runs.stored import Run
from capsule_nets.runs.tensors import load_tensors, load_weights

logger = logging.getLogger(__name__)


def take_weights(network: nn.Module, start: Run, plan: Plan) -> None:
    """Load all of the weights or, for another number of classes, all whose shapes do not depend on that."""
    weights = load_tensors(start.weights)
    if len(plan.labels) != len(start.plan.labels):
        own = network.state_dict()
        fresh = {name: own[name] for name in own.keys() & weights.keys() if own[name].shape != weights[name].shape}
        if len(fresh) < len(own) / 2:  # Otherwise it is another network, which loading refuses.
            logger.info("The classes differ, so %d of the network's %d tensors start afresh.", len(fresh), len(own))
            weights |= fresh
    load_weights(network, weights, start.weights)


def continued(earlier: list[dict[str, float]], history: list[dict[str, float]]) -> list[dict[str, float]]:
    """Append a history to that of the run that it started from, counting the steps on."""
    offset = earlier[-1]["step"] if earlier else 0
    return earlier + [row | {"step": row["step"] + offset} for row in history]
