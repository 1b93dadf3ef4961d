# Pre-trains the stem for --pretrain_steps on any folder of scans, with the train.yaml beside this file.
# In a labelled data set, the people of --fold are left out.
run:
  _target_: capsule_nets.workflows.pretrain
