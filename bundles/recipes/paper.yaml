# The chapter's protocol; docs/differences.md lists where we depart. Put it after train.yaml.
protocol: paper
planner: false
augment: false
max_steps: 2000000
learning_rate: 0.0001
class_balance: 0.5
clip_norm: 0
frozen_norm_share: 0
val_interval: 1000
early_stop: 250000
optimizer: {_target_: torch.optim.Adam, params: $@network_def.parameters(), lr: "@learning_rate", fused: true}
loss: {_target_: capsule_nets.CapsuleLoss, class_weights: "@class_weights", margin: 1.0, reconstruction: 0.1}
lr_scheduler:
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  optimizer: "@optimizer"
  mode: max
  factor: 0.05
  patience: $50000 // max(@val_interval, 1)
