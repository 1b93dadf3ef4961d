# The same plan with more time, and for scans at any orientation. Put it after train.yaml.
effort: 3
orient: true
