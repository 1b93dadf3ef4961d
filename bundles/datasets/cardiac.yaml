# Medical Segmentation Decathlon, Task02: the left atrium in 20 labelled MRI scans. King's College London, CC-BY-SA 4.0.
dataset_dir: data/Task02_Heart
create_dataset: # Only when that folder is missing.
  _target_: capsule_transforms.download
  _mode_: callable
  url: https://msd-for-monai.s3-us-west-2.amazonaws.com/Task02_Heart.tar
  md5: 06ee59366e1e5124267b774dbd654057
channels: [MRI]
patch_sizes:
  paper: [128, 128, 128]
