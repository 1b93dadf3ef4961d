# "@plan::KEY" is decided from the training cases. docs/plan.md gives the rules, and the options that override them.

# From a file to the network's input, in training and in every way of segmenting.
preprocessing:
  _target_: Compose
  transforms:
    - _target_: capsule_transforms.LoadScand
      channels: "@plan::channel_count"
      pictures: "@plan::pictures"
      channel_suffixes: "@plan::channel_suffixes"
    - _target_: capsule_transforms.CheckScand
      extent: "@plan::extent_range"
      spacing: "@plan::spacing_range"
      hounsfield: "@plan::hounsfield_range"
    - {_target_: Orientationd, keys: image, axcodes: RAS, labels: null}
    - _target_: capsule_transforms.Normalised
      windows: "@plan::windows"
      ignore_zeros: "@plan::ignore_zeros"
      air: "@plan::air"
    - {_target_: capsule_transforms.RemoveStripesd, _disabled_: "$not @plan::remove_stripes", windows: "@plan::windows"}
    - _target_: capsule_transforms.Resampled
      spacing: "@plan::spacing"
      keep_axis: "@plan::keep_axis"
      antialias: "@plan::antialias"

# Turns and scales each training patch as it is cut.
pose:
  _target_: capsule_transforms.RandomPose
  _disabled_: $not @augment
  share: "@plan::turn_share"
  degrees: "@plan::degrees"
  axis: "@plan::turn_axis"
  tilt: 0.6
  zoom: "@plan::zoom"
  squeeze: $@plan::zoom / 3
  shift: 0.2

# Changes each training patch.
augmentation:
  _target_: Compose
  _disabled_: $not @augment
  transforms:
    - {_target_: RandAdjustContrastd, keys: image, prob: 0.4, gamma: [0.7, 1.45], retain_stats: true}
    - _target_: RandScaleIntensityd
      _disabled_: $@plan::modality != 'colour'
      keys: image
      prob: 0.5
      factors: $0.15 * @augment
      channel_wise: true
    - _target_: capsule_transforms.RandomArtifact
      shares: "@plan::artifact_shares"
      contrast: "@plan::contrast"

# Runs the network over a scan.
inferer:
  _target_: capsule_nets.workflows.WindowInferer
  patch_size: $@plan::window_size or @plan::patch_size
  slice_axis: "@plan::slice_axis"
  slices: "@plan::slices"
  overlap: "@overlap"
  stretch: "@plan::stretch"
  mirror_axes: $@plan::mirror_axes if @plan::average_mirrors else []
  locator:
    _target_: capsule_nets.workflows.Locator
    _disabled_: $not @plan::locator_zoom
    zoom: "@plan::locator_zoom"
    margin: "@plan::margin"
    least_voxels: "@plan::least_voxels"
    scales: "@plan::refine_scales"
  orienter:
    _target_: capsule_nets.workflows.Orienter
    _disabled_: $not @plan::frame_side
    network: {_target_: capsule_nets.FrameCapsule, in_channels: "@plan::channel_count"}
    side: "@plan::frame_side"
    spacing: "@plan::spacing"
    bundle_root: "@bundle_root"

# From logits to the mask. Between the first and the last, pred holds class indices on the scan's voxels.
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: capsule_transforms.RestoreClassesd}
    - _target_: capsule_transforms.KeepLargestd
      _disabled_: $not @plan::largest_classes
      classes: "@plan::largest_classes"
      together: "@plan::classes_touch"
    - {_target_: capsule_transforms.RestoreAxesd}

# Any torch scheduler, stepped once a step; ReduceLROnPlateau once a validation.
lr_scheduler:
  _target_: WarmupCosineSchedule
  optimizer: "@optimizer"
  warmup_steps: $@max_steps // 20
  warmup_multiplier: 0.01
  t_total: "@max_steps"

# The parts of the loop, under the names that MONAI's tools look for.
train:
  dataset: {_target_: Dataset, data: []} # Entries with an image and a label, in place of dataset_dir.
  inferer: {_target_: SimpleInferer}
  handlers: []
  trainer: {_target_: SupervisedTrainer, _mode_: callable, max_epochs: 1, train_handlers: "@train::handlers"}
