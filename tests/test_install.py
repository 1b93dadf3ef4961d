"""The wheel, in an environment of its own that borrows this one's libraries."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

from helpers import ROOT, command, metrics_of

SHORT_DEMO = """
import sys
from capsule_nets import cli, demo
assert cli.__file__.startswith(sys.prefix)
demo.DEMO_STEPS["phantom"] = 2
cli.main(["demo"])
"""


def test_the_wheel_beside_a_users_transforms(tmp_path):
    def call(*arguments):
        subprocess.run(list(map(str, arguments)), cwd=tmp_path, check=True)

    unwanted = shutil.ignore_patterns(".*", "__pycache__")
    source, env = tmp_path / "source", tmp_path / "env"
    for name in ("capsule_nets", "transforms", "bundles"):
        shutil.copytree(ROOT / name, source / name, ignore=unwanted)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    call(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", source)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"capsule_nets/py.typed", "capsule_transforms/py.typed", "capsule_nets/label/main.py"} <= set(names)
    assert all(name.startswith("capsule_") for name in names)
    venv.create(env)
    call(sys.executable, "-m", "pip", "--python", python := env / "bin/python", "install", "-q", "--no-deps", wheel)
    (next(env.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "transforms.py").write_text("raise SystemExit('the wrong transforms')")

    call(python, "-c", SHORT_DEMO)
    assert metrics_of(tmp_path / "runs/demo")["cases"] == 4
    assert (tmp_path / "runs/demo/masks/phantom_016_seg.nii.gz").is_file()
    call(env / "bin/capsule-nets", "copy")
    shipped, copied = (
        {path.relative_to(root) for path in root.glob("bundles/[!_]*/**/*")} for root in (source, tmp_path)
    )
    assert copied == shipped
    bundle = tmp_path / "bundles/ucaps_3d"
    call(python, *command(bundle, bundle / "configs/inference.json", dataset_dir="runs/demo/phantom/imagesTs")[1:])
    assert len(list(tmp_path.glob("masks/*_seg.nii.gz"))) == 4
