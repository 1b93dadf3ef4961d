# Draws the capsules of the run in --bundle_root, for the scan in --dataset_dir.
run:
  _target_: capsule_nets.workflows.capsules
