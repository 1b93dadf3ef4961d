# EM-routing SegCaps: matrix capsules. Put it after train.yaml.
max_steps: 1200
batch_size: 8
learning_rate: 0.005
network_def:
  _target_: capsule_nets.EMSegCaps2D
  in_channels: "@in_channels"
  out_channels: "@out_channels"
