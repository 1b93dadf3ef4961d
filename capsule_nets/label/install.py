"""MONAI Label's own requirements would replace torch and NumPy, for parts of it that we do not use."""

import re
import subprocess
import sys
from importlib.metadata import requires

WITHOUT_REQUIREMENTS = ("monailabel==0.8.5", "pydicom-seg==0.4.1")


def install() -> None:
    """Into this environment: the ``label`` extra of setup.cfg, and then MONAI Label alone."""
    entries = (re.fullmatch(r'(.*); extra == "label"', entry) for entry in requires("capsule-nets") or ())
    for packages in ([entry[1] for entry in entries if entry], ["--no-deps", *WITHOUT_REQUIREMENTS]):
        if status := subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-compile", *packages]
        ).returncode:
            sys.exit(status)
    print("MONAI Label is ready.")
