net_id: network_def
config_file: configs/inference.json
meta_file: configs/metadata.json
ckpt_file: models/model.pt
filepath: models/model.onnx
use_trace: true
converter_kwargs:
  input_names:
  - image
  output_names:
  - logits
  dynamic_axes:
    image:
      0: size_0
      2: size_2
      3: size_3
      4: size_4
    logits:
      0: size_0
      2: size_2
      3: size_3
      4: size_4
  dynamo: false
