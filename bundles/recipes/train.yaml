learning_rate: 0.012
frozen_norm_share: 0.15

optimizer:
  _target_: capsule_nets.Soap
  params: $@network_def.parameters()
  lr: "@learning_rate"
  betas: [0.9, 0.99]
  weight_decay: 0.1

loss:
  _target_: capsule_nets.CapsuleLoss
  cross_entropy: 1.0
  class_weights: "@class_weights"
  dice: 1.0
  calibrated: $@unlabelled_share > 0
  margin: 0.1 # This and the next count only for capsule networks.
  reconstruction: 0.01

# What MONAI's tools look for.
bundle_root: null
dataset_dir: null
device: auto
in_channels: "@plan::in_channels"
out_channels: "@plan::out_channels"
depth: "@plan::depth"
width: "@plan::width"

run:
  _target_: capsule_nets.workflows.train
