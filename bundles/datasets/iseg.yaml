# iSeg-2017, as its organisers distribute it under an agreement: subject-N-T1, -T2 and -label as Analyze files.
channels: [T1, T2]
channel_suffixes: [-T1, -T2]
label_suffix: -label
labels: {0: background, 10: CSF, 150: GM, 250: WM}
label_aliases: {1: 10, 2: 150, 3: 250} # Some copies count from 0 to 3.
held_out: [subject-9]
analyze_masks: true # The challenge takes subject-N-label.hdr and .img.
patch_sizes:
  paper: [64, 64, 64]
