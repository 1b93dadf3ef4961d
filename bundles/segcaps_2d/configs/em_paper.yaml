# EM-routing SegCaps at full size. Put it after paper.yaml.
batch_size: 2
network_def:
  _target_: capsule_nets.EMSegCaps2D
  in_channels: "@in_channels"
  out_channels: "@out_channels"
  types: [2, 4, 8, 16]
  up_kernels: [3, 3, 3, 3]
