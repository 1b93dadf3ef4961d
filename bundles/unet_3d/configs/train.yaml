# MONAI's BasicUNet under 3D-UCaps' recipe. docs/options.md lists the settings that all bundles share.
max_steps: 700
batch_size: 2
learning_rate: 0.008

network_def:
  _target_: BasicUNet
  in_channels: "@in_channels"
  out_channels: "@out_channels"
  norm: batch # As in the compact 3D-UCaps. On Hippocampus it scores a point more than instance normalisation.

loss:
  _target_: capsule_nets.CapsuleLoss
  cross_entropy: 1.0
  class_weights: "@class_weights"
  dice: 1.0

optimizer:
  _target_: torch.optim.AdamW
  params: $@network_def.parameters()
  lr: "@learning_rate"
  betas: [0.85, 0.95]
  weight_decay: 0.01
  fused: true

run:
  _target_: capsule_nets.workflows.train
