# SS-3DCapsNet, compact enough for a laptop. docs/options.md lists the settings that all bundles share.
max_steps: 700
batch_size: 2
learning_rate: 0.008

network_def:
  _target_: capsule_nets.SS3DCapsNet
  in_channels: "@in_channels"
  out_channels: "@out_channels"

loss:
  _target_: capsule_nets.CapsuleLoss
  cross_entropy: 1.0
  class_weights: "@class_weights"
  dice: 1.0
  margin: 0.1
  reconstruction: 0.01

optimizer:
  _target_: torch.optim.AdamW
  params: $@network_def.parameters()
  lr: "@learning_rate"
  betas: [0.85, 0.95]
  weight_decay: 0.01
  fused: true

# Unless --pretrained names a run of pretrain.yaml, each fold pre-trains first, without the people it scores.
pretrain_steps: 200
pretext_loss:
  _target_: capsule_nets.PretextLoss
  consistency: 0.1
  reconstruction: 1.0

# What MONAI's tools look for. A training takes the channel counts from its data.
bundle_root: null
dataset_dir: null
device: auto
in_channels: 1
out_channels: 3
train:
  dataset: {_target_: Dataset, data: []}
  inferer: {_target_: SimpleInferer}
  handlers: []
  trainer: {_target_: SupervisedTrainer, _mode_: callable, max_epochs: 1, train_handlers: "@train::handlers"}

run:
  _target_: capsule_nets.workflows.train
