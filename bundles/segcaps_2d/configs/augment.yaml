# Turns, scales and corrupts the training patches. Put it after train.yaml.
ignore_zeros: true # So that black corners around a resampled scan look as they do in training.
frozen_norm_share: 0.2
pose: {_target_: capsule_transforms.RandomPose, share: 0.45, degrees: 55, shift: 0.17}
augmentation:
  _target_: capsule_transforms.RandomArtifact
  shares: {gibbs: 0.02, motion: 0.08, ghosting: 0.02, spike: 0.1, shading: 0.1, noise: 0.02}
