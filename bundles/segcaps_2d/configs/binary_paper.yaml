# The original 2D-SegCaps at full size. Put it after paper.yaml, whose network it changes.
slices: 1
network_def::decoder::4: [2, 16]
network_def::background_capsule: false
