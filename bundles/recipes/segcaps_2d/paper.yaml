# The chapter's Multi-SegCaps.
batch_size: 16
slices: 5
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
