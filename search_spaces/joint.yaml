# Search the whole pipeline at once. A new method or learning rate costs a training, and a new
# fusion almost nothing.
objective: {metric: val/miou, direction: maximize}
cost_aware: true
params:
  incremental.method: {choices: [mib, plop, ewf]}
  incremental.lr: {low: 0.0001, high: 0.01, log: true}
  blend.mode: {choices: [class_aware, random]}
  blend.number: {low: 1, high: 3}
  rebalance.alpha: {low: 0.01, high: 10, log: true}
  rebalance.beta: {low: 0.1, high: 10, log: true}
  rebalance.lr: {low: 0.0003, high: 0.03, log: true}
  fuse.mode: {choices: [weighted, replace]}
  fuse.top_k: {low: 0.001, high: 1.0, log: true}
  fuse.lambda: {low: 0.001, high: 1.0, log: true, when: {fuse.mode: weighted}}
# The paper's values. Its learning rates suit only its optimiser, so the recipe's are kept.
baseline:
  incremental.method: ewf
  blend.mode: class_aware
  blend.number: 1
  rebalance.alpha: 1
  rebalance.beta: 1
  fuse.mode: weighted
  fuse.top_k: 0.1
  fuse.lambda: 0.01
