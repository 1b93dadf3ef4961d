# What all bundles share. A bundle's configs, overlays and the command line replace any entry of these sections.

# Every command.
common:
  bundle_root: null # The folder above the first config file.
  dataset_dir: null
  output_dir: null # runs/BUNDLE, masks or evaluation.
  device: auto # CUDA where there is one. Or cpu, cuda, cuda:1.
  precision: auto # bf16 where the hardware has instructions for it. Or fp32, bf16.
  overlap: 0.25 # Of neighbouring windows at inference.

# What a data set overlay sets. Whatever is null comes from the data.
data:
  create_dataset: null # Called with dataset_dir when that folder is missing.
  channels: null # Names, such as [T1, T2]. One called CT is normalised as Hounsfield units.
  labels: null # From value to name.
  label_aliases: {} # Other values that some files use for the same labels.
  channel_suffixes: [] # Where each channel has a file: NAME + suffix.
  label_suffix: null # Where labels lie among the images: NAME + suffix.
  analyze_masks: false # Also write each mask as Analyze, named with label_suffix.
  subject_pattern: null # A regular expression whose first group finds the person in a case's name.
  held_out: [] # Names of a fixed test set, in place of folds.
  spacing: null # Millimetres along R, A and S.
  patch_sizes: {} # For each protocol.

training:
  fold: 0 # Or all: train on every case, and score none.
  folds: 4
  split: subject # Or paper.
  seed: 0
  protocol: compact # Chooses among the data set's patch_sizes.
  patch_size: null
  spatial_dims: 3 # 2 trains the network on slices.
  slices: 1 # Adjacent slices that a 2D network takes as channels.
  slice_axis: null # 0, 1 or 2 for R, A or S.
  foreground_share: 0.5 # Of the patches.
  labelled_cases: 0 # Train on only so many of the training cases, drawn by the seed. 0: all.
  stretch: 1.5 # At inference, one window takes a whole axis of at most so many patches.
  ignore_zeros: false # Zeros are outside the scan, so normalising leaves them out.
  remove_stripes: false # Subtract the plane waves that spikes in k-space leave.
  mirror_axes: [] # 0, 1 or 2 for R, A or S. Training mirrors along them, and inference averages the mirror images.
  largest_component: false # Keep only the largest connected piece of the foreground.
  pose: null # Turns and scales patches as they are cut.
  augmentation: null # A dictionary transform of a patch's image and label.
  class_balance: 0.0 # class_weights are 1 / frequency to this power.
  clip_norm: 1.0 # The longest gradient that a step uses. 0: any.
  frozen_norm_share: 0.0 # Of the steps, at the end, in which batch normalisation uses its running statistics.
  val_interval: 0 # Steps between scores on a tenth of the training people. The best weights are kept. 0: the last.
  early_stop: 0 # Stop after so many steps without a better validation score.
  memory_gb: 2.0 # Of prepared cases kept on the device. The rest are read from disk.

  # Set by each bundle.
  network_def: null
  loss: null
  optimizer: null
  max_steps: null
  batch_size: null
  learning_rate: null

  # Set from the data, for use as "@in_channels".
  in_channels: null
  out_channels: null
  class_weights: null

  start_from: null # A run or bundle to fine-tune. Its network, weights, labels and pre-processing are taken over.

  # The parts of the loop, under the names that MONAI's tools look for.
  train:
    dataset: {_target_: Dataset, data: []} # Entries with an image and a label, in place of dataset_dir.
    inferer: {_target_: SimpleInferer}
    handlers: []
    trainer: {_target_: SupervisedTrainer, _mode_: callable, max_epochs: 1, train_handlers: "@train::handlers"}

  # Any torch scheduler, stepped once a step; ReduceLROnPlateau once a validation.
  lr_scheduler: "@one_cycle"
  one_cycle:
    _target_: capsule_nets.workflows.one_cycle
    optimizer: "@optimizer"
    steps: "@max_steps"
  on_plateau: # The chapter's.
    _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
    optimizer: "@optimizer"
    mode: max
    factor: 0.05
    patience: $50000 // max(@val_interval, 1)

  # For networks with a pretext task.
  pretrained: null # A pre-training run's folder.
  pretrain_steps: 0
  pretext_loss: null

inference:
  network_def: null
  inferer: null
  ensemble: false # true: average the folds of a cross-validation. Or a list of run folders.
  probabilities: false # Also write NAME_prob.nii.gz, with the classes on the last axis.

# What MONAI Label and MONAI's other tools read in an inference.json. `run` does the same work in less memory.
standard:
  preprocessing:
    _target_: Compose
    transforms: [{_target_: capsule_nets.workflows.standard.PrepareScan, bundle_root: "@bundle_root"}]
  postprocessing:
    _target_: Compose
    transforms: [{_target_: capsule_nets.workflows.standard.RestoreMask, bundle_root: "@bundle_root"}]
  dataset:
    _target_: Dataset
    data: {_target_: capsule_nets.workflows.standard.list_scans, bundle_root: "@bundle_root", path: "@dataset_dir"}
    transform: "@preprocessing"
  handlers:
    - {_target_: CheckpointLoader, load_path: "$(@bundle_root or '.') + '/models/model.pt'", load_dict: {model: "@network_def"}}
    - {_target_: capsule_nets.workflows.standard.MaskSaver, bundle_root: "@bundle_root", output_dir: "@output_dir"}
  evaluator:
    _target_: SupervisedEvaluator
    device: "@device"
    val_data_loader: {_target_: DataLoader, dataset: "@dataset"}
    network: "@network_def"
    inferer: "@inferer"
    postprocessing: "@postprocessing"
    val_handlers: "@handlers"
  run_evaluator: $@evaluator.run()

capsules:
  atoms: [0, 1, 2, 3, 4, 5] # Of the class capsules, varied one at a time.
  nudges: [-0.25, -0.125, 0, 0.125, 0.25] # What is added to each.

evaluation:
  include_seen: false # Also score the scans that the model was trained on.

robustness:
  runs: null # A list of run folders, or a mapping from names to them. By default, the bundle_root.
  angles: [15, 30, 45, 60, 75, 90] # Degrees.
  axes: [x, y, z, all]
  artifacts: [gibbs, motion, ghosting, spike, shading]
  severities: [0.5, 1, 1.5] # 1 is TorchIO's default range, and alpha = 0.5 for Gibbs.
  sensitivity: true # To a shift or a rescaling by one voxel.
  max_cases: 0 # A random sample of the cases. 0: all.
  seed: 0
  save_scans: false # Also write each condition's scans and labels as a data set, in scans/.
