# EM-routing SegCaps: matrix capsules. Put it after train.yaml.
effort: 0.4
learning_rate: 0.005
network_def:
  _target_: capsule_nets.EMSegCaps2D
  in_channels: "@in_channels"
  out_channels: "@out_channels"
