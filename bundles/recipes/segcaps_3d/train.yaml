# 3D-SegCaps, compact enough for a laptop. It takes its 2D form for thick slices and pictures.
spatial_dims: "@plan::spatial_dims"
network_def:
  _target_: capsule_nets.SegCaps3D
  spatial_dims: "@spatial_dims"
  in_channels: "@in_channels"
  out_channels: "@out_channels"
  stem_channels: "@width"
  encoder: $([[2, 16]] * 2 + [[2, 32]] * 6)[:2 * @depth]
  decoder: $([[2, 32]] * 4 + [[2, 16]] * 2 + [[1, @width]])[1 - 2 * @depth:]
