# Augmentation at twice the usual strength, for scans that may be turned or corrupted. Put it after train.yaml.
augment: 2
