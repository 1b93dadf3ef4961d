# Trains every fold with the train.yaml beside this file, and pools the scores.
fold: all
run:
  _target_: capsule_nets.workflows.cross_validate
