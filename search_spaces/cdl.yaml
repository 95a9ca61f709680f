# How should the Class Desensitization Loss be weighted? Trials share the blended set's features.
objective: {metric: val/miou, direction: maximize}
params:
  rebalance.alpha: {low: 0.01, high: 10, log: true}
  rebalance.beta: {low: 0.1, high: 10, log: true}
  rebalance.margin: {low: 0.1, high: 2}
  rebalance.lr: {low: 0.0001, high: 0.03, log: true}
# The paper's values. Its learning rate suits only its optimiser, so the recipe's is kept.
baseline: {rebalance.alpha: 1, rebalance.beta: 1, rebalance.margin: 1}
