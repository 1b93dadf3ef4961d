import os

import numpy as np
import pytest
import torch
from helpers import decathlon, hidden_ball, run, two_folders

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when the kernel's module is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA card"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return decathlon(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """A finished run of the default bundle. Tests only read it."""
    folder = tmp_path_factory.mktemp("trained")
    run("ucaps_3d", "train", dataset_dir=data, output_dir=folder, max_steps=80, patch_size=[16, 16, 16], augment=False)
    return folder


@pytest.fixture(scope="session")
def balls(tmp_path_factory):
    return two_folders(
        tmp_path_factory.mktemp("balls"), {f"s{k}": hidden_ball(k) for k in range(5)}, np.eye(4), ["ball"]
    )


@pytest.fixture(scope="session")
def located_run(balls, tmp_path_factory):
    """A finished run that locates first. Tests only read it."""
    folder = tmp_path_factory.mktemp("located")
    run("ucaps_3d", "train", dataset_dir=balls, output_dir=folder, max_steps=100, patch_size=[24] * 3, locate=True)
    return folder
