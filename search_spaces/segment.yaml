# The best model for a dataset, within a time budget. See docs/best-model.md.
recipe: segment
objective: {metric: val/miou, direction: maximize}
folds: 4
cost_aware: true
timeout: 900
# A threshold for each class would be fitted to the few frames of one fold.
set: {postprocess.threshold: 0}
params:
  train.flip: {choices: [false, true]}
  train.warp: {choices: [0, 0.25]}
  train.sampling: {choices: [sqrt, balanced, uniform]}
  train.min_updates: {low: 450, high: 2000, log: true}
  train.lr: {low: 0.001, high: 0.03, log: true}
  train.loss: {choices: [cross_entropy+dice, focal+dice]}
  train.colour: {choices: [0, 0.3]}
  train.optimizer: {choices: [muon, adamw]}
  model.decoder: {choices: [conv, mlp, deeplab]}
  model.dropout: {low: 0, high: 0.6}
  model.channels: {choices: [64, 96]}
  postprocess.threshold: {choices: [0, 0.5, 0.7]}
  data.size: {choices: [[336, 588], [192, 336], [476, 840]]}
  model.backbone: {choices: [vit_small_patch14_dinov2.lvd142m, resnet18.a1_in1k]}
  model.frozen: {choices: [true, false]}
  train.backbone_lr_scale: {low: 0.01, high: 1, log: true, when: {model.frozen: false}}
  train.layer_decay: {choices: [0.8, 1], when: {model.frozen: false}}
# Good starting points, cheapest first. One that would not finish in the time left is dropped.
configurations:
  - {train.flip: true, train.warp: 0.25}
  - {train.sampling: balanced}
  - model.backbone: resnet18.a1_in1k
    model.frozen: false
    model.decoder: deeplab
    model.channels: 96
    model.dropout: 0
    data.size: [192, 336]
    train.optimizer: adamw
    train.lr: 0.003
    train.backbone_lr_scale: 1
    train.layer_decay: 1
    train.min_updates: 800
    train.flip: true
    train.warp: 0.25
    train.colour: 0.3
  - {data.size: [476, 840]}
  - model.frozen: false
    model.dropout: 0
    train.optimizer: adamw
    train.lr: 0.002
    train.backbone_lr_scale: 0.02
    train.layer_decay: 0.8
    train.min_updates: 1200
    train.flip: true
    train.warp: 0.25
    train.colour: 0.3
