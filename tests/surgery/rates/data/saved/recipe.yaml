format: workbench-recipe
version: 1
model: Sequential
steps:
- edit: set_rates
  request:
    lr: 0.1
    layer_decay: 1.0
    weight_decay: 0.05
    min_scale: 0.0
    decay_biases: false
    decay_norms: false
    decay_listed: false
    matcher: auto
  result:
    groups:
      decay:
        lr: 0.1
        weight_decay: 0.05
      no_decay:
        lr: 0.1
        weight_decay: 0.0
    settings_changed: [lr, weight_decay]
- edit: group
  request:
    target: null
    name: no_decay
    lr: 0.7
    weight_decay: null
  result:
    groups:
      decay:
        lr: 0.1
        weight_decay: 0.05
      no_decay:
        lr: 0.7
        weight_decay: 0.0
    settings_changed: []
- edit: set_rates
  request:
    lr: 0.1
    layer_decay: 0.5
    weight_decay: 0.05
    min_scale: 0.0
    decay_biases: false
    decay_norms: false
    decay_listed: false
    matcher: auto
  result:
    groups:
      layer_0_decay:
        lr: 0.025
        weight_decay: 0.05
      layer_0_no_decay:
        lr: 0.025
        weight_decay: 0.0
      layer_1_decay:
        lr: 0.05
        weight_decay: 0.05
      layer_1_no_decay:
        lr: 0.05
        weight_decay: 0.0
      layer_2_decay:
        lr: 0.1
        weight_decay: 0.05
      layer_2_no_decay:
        lr: 0.1
        weight_decay: 0.0
    settings_changed: [layer_decay]
- edit: group
  request:
    target: null
    name: layer_1_decay
    lr: 0.6
    weight_decay: null
  result:
    groups:
      layer_0_decay:
        lr: 0.025
        weight_decay: 0.05
      layer_0_no_decay:
        lr: 0.025
        weight_decay: 0.0
      layer_1_decay:
        lr: 0.6
        weight_decay: 0.05
      layer_1_no_decay:
        lr: 0.05
        weight_decay: 0.0
      layer_2_decay:
        lr: 0.1
        weight_decay: 0.05
      layer_2_no_decay:
        lr: 0.1
        weight_decay: 0.0
    settings_changed: []
- edit: group
  request:
    target: '4'
    name: head
    lr: 0.3
    weight_decay: null
  result:
    groups:
      layer_0_decay:
        lr: 0.025
        weight_decay: 0.05
      layer_0_no_decay:
        lr: 0.025
        weight_decay: 0.0
      layer_1_decay:
        lr: 0.6
        weight_decay: 0.05
      layer_1_no_decay:
        lr: 0.05
        weight_decay: 0.0
      head:
        lr: 0.3
        weight_decay: 0.05
      head_no_decay:
        lr: 0.3
        weight_decay: 0.0
    settings_changed: []
- edit: group
  request:
    target: null
    name: head
    lr: null
    weight_decay: 0.2
  result:
    groups:
      layer_0_decay:
        lr: 0.025
        weight_decay: 0.05
      layer_0_no_decay:
        lr: 0.025
        weight_decay: 0.0
      layer_1_decay:
        lr: 0.6
        weight_decay: 0.05
      layer_1_no_decay:
        lr: 0.05
        weight_decay: 0.0
      head:
        lr: 0.3
        weight_decay: 0.2
    settings_changed: []
