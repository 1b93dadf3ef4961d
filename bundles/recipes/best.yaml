# The same plan with more time. Put it after train.yaml.
effort: 3
