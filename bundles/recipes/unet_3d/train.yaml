# MONAI's BasicUNet under the capsule networks' recipe, narrowed for a laptop as they are.
spatial_dims: "@plan::spatial_dims"
network_def:
  _target_: BasicUNet
  spatial_dims: "@spatial_dims"
  in_channels: "@in_channels"
  out_channels: "@out_channels"
  features: $[@width, 32, 64, 96, 128, @width]
  act: relu
  norm: batch # As in the compact 3D-UCaps. On Hippocampus it scores a point more than instance normalisation.
