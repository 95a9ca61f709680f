# Which prompts should RoSIS be trained on, and which should it get at inference?
# Every `train` and `model` key retrains. Pin them with --set to search on one model alone.
recipe: rosis
# Unlike Challenge IoU, ISINet IoU counts false positives.
objective: {metric: val/isi_iou, direction: maximize}
cost_aware: true
params:
  train.kinds: {choices: [[name, description, location], [name, location], [name, description]]}
  train.negative_ratio: {choices: [0.5, 1.0, 2.0]}
  model.token_count: {choices: [10, 20]}
  # Other wording runs the trained model again, on that kind of prompt alone.
  # null is the wording that it was trained on.
  predict.name: {choices: [null, "The {name} in the picture"]}
  # The rest combine cached predictions, and run no network.
  combine.kinds:
    choices: [[name, description], [name], [description]]
    when: {train.kinds: [[name, description, location], [name, description]]}
  combine.refine:
    choices: [true, false]
    when: {train.kinds: [[name, description, location], [name, location]]}
  combine.threshold: {low: 0.1, high: 0.9}
  combine.location_threshold: {low: 0.1, high: 0.9, when: {combine.refine: true}}
  combine.mask_threshold: {low: 0.2, high: 0.8}
baseline:  # the paper's values
  train.kinds: [name, description, location]
  train.negative_ratio: 1.0
  model.token_count: 20
  predict.name: null
  combine.kinds: [name, description]
  combine.refine: true
  combine.threshold: 0.5
  combine.location_threshold: 0.5
  combine.mask_threshold: 0.5
