# A workbench recipe. Keep its "end of recipe" line, which shows that the file is whole.
format: workbench-recipe
version: 1
model: Sequential
steps:
- edit: prune
  request:
    target: '0'
    amount: 0.5
    method: magnitude
    scope: layer
    pattern: null
    seed: null
  result:
    zeros:
      0.weight: 2
    expects:
      shapes:
        0.weight: [2, 2]
      blocks:
        ? ''
        : 3
- edit: freeze
  request:
    target: '1'
    statistics: true
  result:
    parameters: [1.weight, 1.bias]
    norms: ['1']
- edit: set_rates
  request:
    lr: 0.25
    layer_decay: 1.0
    weight_decay: 0.0
    min_scale: 0.0
    decay_biases: false
    decay_norms: false
    decay_listed: false
    matcher: auto
  result:
    groups:
      decay:
        lr: 0.25
        weight_decay: 0.0
      no_decay:
        lr: 0.25
        weight_decay: 0.0
    settings_changed: [lr]
- edit: freeze_rows
  request:
    target: '3'
    rows:
      ranges:
      - [0, 1]
  result:
    frozen:
      3.weight:
        ranges:
        - [0, 1]
      3.bias:
        ranges:
        - [0, 1]
# end of recipe
