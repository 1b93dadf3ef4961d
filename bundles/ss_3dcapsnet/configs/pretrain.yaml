# Pre-trains the stem on any folder of scans, with the train.yaml beside this file.
# In a labelled data set, the people of --fold are left out.
max_steps: 200
pretrain_steps: "@max_steps"
run:
  _target_: capsule_nets.workflows.pretrain
