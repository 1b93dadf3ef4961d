# Scores the run in --bundle_root, or several in --runs, on rotated and corrupted copies of cases that are new to them.
run:
  _target_: capsule_nets.workflows.robustness
