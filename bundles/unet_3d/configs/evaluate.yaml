# Scores the run in --bundle_root on the labelled cases in --dataset_dir that it was not trained on.
run:
  _target_: capsule_nets.workflows.evaluate
