# The chapter's Multi-SegCaps and protocol; docs/differences.md lists where we depart. Put it after train.yaml.
protocol: paper
max_steps: 2000000
learning_rate: 0.0001
class_balance: 0.5
clip_norm: 0
val_interval: 1000
early_stop: 250000
lr_scheduler: "@on_plateau"
optimizer: {_target_: torch.optim.Adam, params: $@network_def.parameters(), lr: "@learning_rate", fused: true}
loss: {_target_: capsule_nets.CapsuleLoss, class_weights: "@class_weights", margin: 1.0, reconstruction: 0.1}

network_def:
  _target_: capsule_nets.SegCaps2D
  in_channels: "@in_channels"
  out_channels: "@out_channels"
  encoder: [[2, 16], [4, 16], [4, 32], [8, 32], [8, 64], [8, 32]]
  decoder: [[8, 32], [4, 32], [4, 16], [4, 16], [4, 16]]
  class_atoms: 16
  kernel_size: 5
  up_kernel: 4
  agreement: dot
