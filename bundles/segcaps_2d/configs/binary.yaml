# The original 2D-SegCaps, compact: one slice in, and no capsule for the background. With two classes that leaves
# one output capsule. Put it after train.yaml.
slices: 1
network_def:
  _target_: capsule_nets.SegCaps2D
  in_channels: "@in_channels"
  out_channels: "@out_channels"
  background_capsule: false
