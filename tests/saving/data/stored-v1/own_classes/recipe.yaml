format: workbench-recipe
version: 1
model: Net
steps:
- edit: replace
  request:
    target: norm
    replacement: frozen_batch_norm
    options: {}
    seed: 63842553
  result:
    layers:
      norm: null
    exact: false
    has_weights: true
    skipped: 0
- edit: replace
  request:
    target: class:workbench.surgery.replacing.frozen_batch_norm.FrozenBatchNorm
    replacement:
      layer: Identity
      arguments: {}
    options: {}
    seed: 6837336
  result:
    layers:
      norm:
        layer: Identity
        arguments: {}
    exact: true
    has_weights: false
    skipped: 0
