format: workbench-recipe
version: 1
model: Net
steps:
- edit: replace
  request:
    target: norm
    replacement: frozen_batch_norm
    options: {}
    seed: 1585767521
  result:
    layers:
      norm: null
    exact: false
    has_weights: true
    skipped: 0
