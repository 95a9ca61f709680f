pipeline: teach
seed: 0
precision: auto
workers: 1
data:
  size:
  - 128
  - 224
  fold: null
  task: null
  class_order: null
model:
  backbone: resnet18.a1_in1k
  channels: 96
  aspp_rates:
  - 2
  - 4
  - 6
  weights: pretrained
base:
  optimizer: adamw
  lr: 0.003
  decay: one_cycle
  milestones:
  - 0.6
  - 0.8
  weight_decay: 0.0001
  batch_size: 8
  epochs: 10
  min_updates: 500
  max_updates: 6000
  classifier_lr_scale: 1.0
  freeze_norm: false
  backbone_lr_scale: 1.0
  flip: false
  warp: 0.25
  sampling: uniform
  keep: last
incremental:
  optimizer: adamw
  lr: 0.0003
  decay: one_cycle
  milestones:
  - 0.6
  - 0.8
  weight_decay: 0.0001
  batch_size: 8
  epochs: 10
  min_updates: 80
  max_updates: 2000
  classifier_lr_scale: 10.0
  freeze_norm: true
  backbone_lr_scale: 0.05
  flip: false
  warp: 0.0
  sampling: uniform
  keep: last
  method: mib
memory:
  per_class: 50
  min_area: 0.002
  choice: random
inpaint:
  source: classical
  count: 40
  margin: 0.03
  score:
    enabled: false
    network: resnet18.a1_in1k
    weights: null
    frames: 100
  ddpm:
    channels: 32
    shrink: 4
    steps: 20
    unet:
      optimizer: adamw
      lr: 0.003
      decay: one_cycle
      milestones:
      - 0.6
      - 0.8
      weight_decay: 0.0001
      batch_size: 4
      epochs: 0
      min_updates: 1200
      max_updates: null
  ldm:
    pretrained: null
    prompt: ''
    channels: 32
    steps: 20
    vae:
      optimizer: adamw
      lr: 0.003
      decay: one_cycle
      milestones:
      - 0.6
      - 0.8
      weight_decay: 0.0001
      batch_size: 8
      epochs: 0
      min_updates: 400
      max_updates: null
      crop: 64
      kl_weight: 1.0e-06
    unet:
      optimizer: adamw
      lr: 0.003
      decay: one_cycle
      milestones:
      - 0.6
      - 0.8
      weight_decay: 0.0001
      batch_size: 4
      epochs: 0
      min_updates: 1200
      max_updates: null
replay:
  enabled: false
  pseudo_labels: teacher
blend:
  samples: 1000
  per_class: false
  number: 1
  mode: random
  rotation: 30.0
  scale: 1.15
  flip: false
  shift: 0.05
  colour_match: 0.7
  feather: false
rebalance:
  optimizer: adamw
  lr: 0.001
  decay: one_cycle
  milestones:
  - 0.6
  - 0.8
  weight_decay: 0.0001
  batch_size: 8
  epochs: 3
  min_updates: 600
  max_updates: null
  classifier_lr_scale: 10.0
  freeze_norm: true
  alpha: 1.0
  beta: 1.0
  margin: 1.0
  bce: true
  dice: 0.5
  coarse_loss: true
  calibration: null
  enabled: true
  after: last
fuse:
  mode: weighted
  top_k: 0.1
  lambda: 0.01
parent:
  name: trial 0 of the sweep 'parent'
  size:
  - 128
  - 224
  known:
  - 1
  - 2
  new:
  - 3
  backbone: aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa
  head: bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb
  cutouts: cccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc
  backgrounds: dddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddd
