format: workbench-recipe
version: 1
model: ConvNet
steps:
- edit: remove
  request:
    target: blocks.2
  result:
    removed: [blocks.2]
    lengths:
      blocks: 3
    renamed: {}
    sizes: {}
    lists: []
    config: {}
- edit: slim
  request:
    target: blocks.0.conv1
    amount: 0.25
    scope: group
    only: null
    scores: null
    indices: null
    multiple_of: 1
    inexact: false
  result:
    groups:
      blocks.0.conv1: [12, 9]
    checks: [zeroing]
    kept:
    - [0, 2, 3, 4, 5, 6, 7, 9, 11]
    tensors:
      blocks.0.conv1.weight:
        shape: [12, 8, 3, 3]
        kept: [0]
      blocks.0.conv1.bias:
        shape: [12]
        kept: [0]
      blocks.0.bn.weight:
        shape: [12]
        kept: [0]
      blocks.0.bn.bias:
        shape: [12]
        kept: [0]
      blocks.0.bn.running_mean:
        shape: [12]
        kept: [0]
      blocks.0.bn.running_var:
        shape: [12]
        kept: [0]
      blocks.0.conv2.weight:
        shape: [8, 12, 1, 1]
        kept: [null, 0]
    sizes:
      blocks.0.conv2:
        in_channels: 9
      blocks.0.bn:
        num_features: 9
      blocks.0.conv1:
        out_channels: 9
    config: {}
- edit: freeze
  request:
    target: stem
    statistics: true
  result:
    parameters: [stem.0.weight, stem.0.bias, stem.1.weight, stem.1.bias]
    norms: [stem.1]
- edit: unfreeze
  request:
    target: stem.2
  result:
    parameters: []
    norms: []
- edit: replace
  request:
    target: class:torch.nn.ReLU
    replacement:
      callable: my_function
    options: {}
    seed: 197986272
  result:
    layers:
      stem.2:
        layer: LeakyReLU
        arguments:
          negative_slope: 0.2
      blocks.0.act:
        layer: LeakyReLU
        arguments:
          negative_slope: 0.2
      blocks.1.act:
        layer: LeakyReLU
        arguments:
          negative_slope: 0.2
    exact: true
    has_weights: false
    skipped: 0
- edit: replace
  request:
    target: blocks.1.bn
    replacement: group_norm
    options:
      groups: 3
    seed: 70849268
  result:
    layers:
      blocks.1.bn:
        layer: GroupNorm
        arguments:
          num_groups: 3
          num_channels: 12
    exact: false
    has_weights: true
    skipped: 0
- edit: replace_head
  request:
    num_classes: 3
    target: null
    seed: 0
  result:
    layers:
      fc:
        layer: Linear
        arguments:
          in_features: 8
          out_features: 3
          bias: true
- edit: prune
  request:
    target: blocks.1
    amount: 0.5
    method: magnitude
    scope: layer
    pattern: null
    seed: null
  result:
    zeros:
      blocks.1.conv1.weight: 432
      blocks.1.conv2.weight: 48
- edit: set_rates
  request:
    lr: 0.001
    layer_decay: 0.75
    weight_decay: 0.05
    min_scale: 0.0
    decay_biases: false
    decay_norms: false
    decay_listed: false
    matcher: auto
  result:
    groups:
      layer_1_decay:
        lr: 0.0005625000000000001
        weight_decay: 0.05
      layer_1_no_decay:
        lr: 0.0005625000000000001
        weight_decay: 0.0
      layer_2_decay:
        lr: 0.00075
        weight_decay: 0.05
      layer_2_no_decay:
        lr: 0.00075
        weight_decay: 0.0
      layer_3_decay:
        lr: 0.001
        weight_decay: 0.05
      layer_3_no_decay:
        lr: 0.001
        weight_decay: 0.0
    settings_changed: [layer_decay, weight_decay]
- edit: group
  request:
    target: kind:head
    name: head
    lr: 0.01
    weight_decay: null
  result:
    groups:
      layer_1_decay:
        lr: 0.0005625000000000001
        weight_decay: 0.05
      layer_1_no_decay:
        lr: 0.0005625000000000001
        weight_decay: 0.0
      layer_2_decay:
        lr: 0.00075
        weight_decay: 0.05
      layer_2_no_decay:
        lr: 0.00075
        weight_decay: 0.0
      head:
        lr: 0.01
        weight_decay: 0.05
      head_no_decay:
        lr: 0.01
        weight_decay: 0.0
    settings_changed: []
