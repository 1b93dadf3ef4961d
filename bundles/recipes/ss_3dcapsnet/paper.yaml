# The chapter's SS-3DCapsNet.
pretrain_steps: 10000
unlabelled_share: 0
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
