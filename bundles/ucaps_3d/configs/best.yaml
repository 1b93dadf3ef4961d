# The longest and most robust recipe, tuned on fold 0 of Hippocampus' paper split. Put it after train.yaml.
max_steps: 3900
learning_rate: 0.008
optimizer:
  _target_: capsule_nets.Soap
  params: $@network_def.parameters()
  lr: "@learning_rate"
  betas: [0.95, 0.99]
  weight_decay: 0.1
frozen_norm_share: 0.15
pose: {_target_: capsule_transforms.RandomPose, share: 0.55, degrees: 60, shift: 0.17}
augmentation:
  _target_: capsule_transforms.RandomArtifact
  shares: {gibbs: 0.01, motion: 0.1, ghosting: 0.01, shading: 0.07}
  contrast: 0.1
ignore_zeros: true
remove_stripes: true # In place of training on spikes.
stretch: 2
mirror_axes: [0] # Wrong if your classes tell left from right.
largest_component: true # Wrong if your foreground has several pieces.
