"""Dice on paper fold 0 of Hippocampus with few labelled cases: a table and a plot. Finished runs are reused."""

import argparse
import statistics
from importlib.resources import files
from pathlib import Path

import monai.bundle
from timing import print_header, print_row

from capsule_nets.analysis.drawing import RUN_COLOURS, new_figure
from capsule_transforms.io.files import read_json

BUNDLES = files("capsule_bundles")
MODELS = {"unet_3d": "U-Net", "ucaps_3d": "3D-UCaps", "ss_3dcapsnet": "SS-3DCapsNet"}
SEEDS = {5: (0, 1, 2), 20: (0, 1, 2)}  # By labelled cases.
STEPS = 200


def dice(data: Path, runs: Path, bundle: str, cases: int, seed: int) -> float:
    run = runs / f"few_{bundle}_{cases}_{seed}"
    if not (run / "metrics.json").is_file():
        configs = [str(BUNDLES / bundle / "configs/train.yaml"), str(BUNDLES / "datasets/hippocampus.yaml")]
        settings = {"split": "paper", "max_steps": STEPS, "labelled_cases": cases, "seed": seed}
        monai.bundle.run(config_file=configs, dataset_dir=str(data), output_dir=str(run), **settings)
    return 100 * read_json(run / "metrics.json")["mean_dice"]


def main(data: Path, runs: Path) -> None:
    scores = {b: {n: [dice(data, runs, b, n, seed) for seed in seeds] for n, seeds in SEEDS.items()} for b in MODELS}
    figure = new_figure(6, 3.2)
    axes = figure.add_subplot(xscale="log", xlabel="labelled cases", ylabel="mean Dice %")
    print_header("Model", *(f"{cases} cases" for cases in SEEDS))
    for (bundle, by_cases), colour in zip(scores.items(), RUN_COLOURS):
        means = [statistics.fmean(values) for values in by_cases.values()]
        each_seed = [", ".join(f"{value:.2f}" for value in values) for values in by_cases.values()]
        print_row(MODELS[bundle], *(f"{mean:.2f} ({seeds})" for mean, seeds in zip(means, each_seed)))
        axes.plot(list(SEEDS), means, color=colour, label=MODELS[bundle])
        for cases, values in by_cases.items():
            axes.plot([cases] * len(values), values, "o", color=colour, markersize=4)
    axes.set_xticks(list(SEEDS), list(map(str, SEEDS)))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(runs / "scarce_labels.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/Task04_Hippocampus"))
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    main(**vars(parser.parse_args()))
