# Medical Segmentation Decathlon, Task04: 260 labelled MRI crops. Vanderbilt University Medical Center, CC-BY-SA 4.0.
dataset_dir: data/Task04_Hippocampus
create_dataset: # Only when that folder is missing.
  _target_: capsule_transforms.download
  _mode_: callable
  url: https://msd-for-monai.s3-us-west-2.amazonaws.com/Task04_Hippocampus.tar
  md5: 9d24dba78a72977dbd1d2e110310f31b
channels: [MRI]
patch_sizes:
  paper: [64, 64, 64]
