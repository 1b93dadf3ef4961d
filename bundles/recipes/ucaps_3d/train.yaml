# 3D-UCaps, compact enough for a laptop. It takes its 2D form for thick slices and pictures.
spatial_dims: "@plan::spatial_dims"
network_def:
  _target_: capsule_nets.UCaps3D
  spatial_dims: "@spatial_dims"
  in_channels: "@in_channels"
  out_channels: "@out_channels"
  stem_channels: $[@width // (@spatial_dims - 1), @width]
  primary: $[2, @width // (2 * @spatial_dims - 2)]
  encoder: $[[4, 8], [4, 8], [4, 16], [4, 16], [4, 24], [4, 24], [4, 32]][:2 * @depth - 1]
  class_atoms: $min(max(256 // @out_channels, 4), 32)
  up_channels: $[96, 64, 32, @width // (@spatial_dims - 1)][-@depth:]
  decoder_channels: $[96, 64, max(@width, 32), @width][-@depth:]
  # Structures fill much of a 2D patch, where a wide reconstruction would take a seventh of each step.
  reconstruction_channels: $[16, 32] if @spatial_dims == 2 else [64, 128]
