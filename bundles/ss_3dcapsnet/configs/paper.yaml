# The chapter's SS-3DCapsNet and protocol; docs/differences.md lists where we depart. Put it after train.yaml.
protocol: paper
max_steps: 2000000
learning_rate: 0.0001
class_balance: 0.5
clip_norm: 0
val_interval: 1000
early_stop: 250000
lr_scheduler: "@on_plateau"
optimizer: {_target_: torch.optim.Adam, params: $@network_def.parameters(), lr: "@learning_rate", fused: true}
pretrain_steps: 10000
loss: {_target_: capsule_nets.CapsuleLoss, class_weights: "@class_weights", margin: 1.0, reconstruction: 0.1}

network_def:
  _target_: capsule_nets.SS3DCapsNet
  in_channels: "@in_channels"
  out_channels: "@out_channels"
  stem_channels: [16, 32, 64]
  stem_kernel: 5
  stem_dilations: [1, 3, 3]
  primary: [16, 4]
  primary_kernel: 3
  encoder: [[16, 8], [16, 8], [8, 16], [8, 16], [8, 32]]
  class_atoms: 64
  up_channels: [256, 128, 64]
  decoder_channels: [128, 64]
  shared: false
  agreement: dot
