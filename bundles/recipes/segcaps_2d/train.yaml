# 2D-SegCaps, compact enough for a laptop. On scans it is Multi-SegCaps, which sees adjacent slices.
spatial_dims: 2
network_def:
  _target_: capsule_nets.SegCaps2D
  spatial_dims: "@spatial_dims"
  in_channels: "@in_channels"
  out_channels: "@out_channels"
  stem_channels: "@width"
  encoder: $([[2, 16]] * 2 + [[2, 32]] * 6)[:2 * @depth]
  decoder: $([[2, 32]] * 4 + [[2, 16]] * 2 + [[1, @width]])[1 - 2 * @depth:]
