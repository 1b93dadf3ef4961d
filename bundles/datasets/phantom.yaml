# Synthetic ellipsoids, drawn on first use. Scores on them show that the plumbing works, and nothing more.
dataset_dir: data/phantom
create_dataset:
  _target_: capsule_transforms.write_phantom
  _mode_: callable
