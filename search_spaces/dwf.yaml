# How much of the incremental model should return after rebalancing?
objective: {metric: val/miou, direction: maximize}
params:
  fuse.mode: {choices: [weighted, replace]}
  fuse.top_k: {low: 0.001, high: 1.0, log: true}
  fuse.lambda: {low: 0.001, high: 1.0, log: true, when: {fuse.mode: weighted}}
baseline: {fuse.mode: weighted, fuse.top_k: 0.1, fuse.lambda: 0.01}  # the paper's values
