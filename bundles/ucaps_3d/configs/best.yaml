# The longest and most robust recipe, tuned on fold 0 of Hippocampus' paper split. Put it after train.yaml.
max_steps: 3800
learning_rate: 0.007
frozen_norm_share: 0.15
pose: {_target_: capsule_transforms.RandomPose, share: 0.5, degrees: 55, shift: 0.17}
augmentation:
  _target_: capsule_transforms.RandomArtifact
  shares: {gibbs: 0.01, motion: 0.14, ghosting: 0.01, shading: 0.09}
  contrast: 0.1
ignore_zeros: true
remove_stripes: true # In place of training on spikes.
stretch: 2
mirror_axes: [0] # Wrong if your classes tell left from right.
largest_component: true # Wrong if your foreground has several pieces.
