# EM-routing SegCaps: matrix capsules. Put it after train.yaml.
batch_size: 8
network_def:
  _target_: capsule_nets.EMSegCaps2D
  in_channels: "@in_channels"
  out_channels: "@out_channels"
