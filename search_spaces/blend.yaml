# How many composites, of what kind? Add ldm or ddpm to the sources to train a generator too.
objective: {metric: val/miou, direction: maximize}
params:
  blend.samples: {choices: [100, 300, 500, 1000, 2000]}
  blend.number: {low: 1, high: 4}
  blend.mode: {choices: [class_aware, random]}
  inpaint.source: {choices: [classical, crop]}
# The paper's values, with the recipe's own background source.
baseline: {blend.samples: 1000, blend.number: 1, blend.mode: class_aware}
