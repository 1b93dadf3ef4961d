# The chapter's U-Net baseline.
network_def:
  _target_: BasicUNet
  in_channels: "@in_channels"
  out_channels: "@out_channels"
