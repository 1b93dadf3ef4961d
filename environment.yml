# The dependencies are in setup.cfg; conda-forge's MONAI is too old for them.
name: capsule-nets
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - -e .
