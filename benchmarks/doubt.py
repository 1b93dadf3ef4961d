"""How well doubt ranks masks by their error, over a fold's held-out cases, half of them with a random artifact."""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr
from timing import print_header, print_row

from capsule_nets.analysis.metrics import score_case, summarise
from capsule_nets.workflows import Run, Segmenter
from capsule_transforms.augmentation.corruptions import ARTIFACTS, Condition
from capsule_transforms.datasets.layouts import find_data_set
from capsule_transforms.io.files import read_json
from capsule_transforms.io.labels import read_classes


def main(run: Path, data: Path) -> None:
    segmenter, rng = Segmenter.load(run), np.random.default_rng(0)
    plan, held_out = segmenter.plan, read_json(run / "folds.json")[Run(run).metrics["run"]["fold"]]
    rows = []
    for index, case in enumerate(each for each in find_data_set(data, plan.layout).labelled if each.name in held_out):
        stored = segmenter.read(*case.images)
        truth = stored.on_ras_axes(read_classes(case.label, stored, plan.labels, plan.label_aliases))
        condition = Condition(rng.choice(list(ARTIFACTS)), rng.choice([0.5, 1, 1.5])) if index % 2 else Condition()
        scan, truth = condition.apply(stored.to_ras(), truth, 0, case.name)
        found = segmenter.segment(scan)
        scores = score_case(case.name, truth, found.classes, scan.affine, list(plan.labels.values()), None)
        rows.append((found.doubt, 1 - summarise(scores)["mean_dice"]))
    print_header("Cases", "Count", "Spearman's correlation")
    for name, chosen in (("All", rows), ("Clean", rows[::2])):
        print_row(name, len(chosen), f"{spearmanr(chosen).statistic:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="one fold's folder")
    parser.add_argument("data", type=Path)
    main(**vars(parser.parse_args()))
