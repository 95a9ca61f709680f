recipe: segment
objective: {metric: val/miou, direction: maximize}
folds: 4
cost_aware: true
timeout: 900
set: {postprocess.threshold: 0}
params:
  train.lr: {low: 0.001, high: 0.03, log: true}
