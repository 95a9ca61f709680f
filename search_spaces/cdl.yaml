# How should the Class Desensitization Loss be weighted? Trials share the blended set's features.
objective: {metric: val/miou, direction: maximize}
params:
  rebalance.alpha: {low: 0.01, high: 10, log: true}
  rebalance.beta: {low: 0.1, high: 10, log: true}
  rebalance.margin: {low: 0.1, high: 2}
  rebalance.lr: {low: 0.0001, high: 0.03, log: true}
# The published setting. Its rate belongs to its optimiser, so the baseline keeps the recipe's.
baseline: {rebalance.alpha: 1, rebalance.beta: 1, rebalance.margin: 1}
