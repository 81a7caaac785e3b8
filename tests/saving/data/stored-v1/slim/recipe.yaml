format: workbench-recipe
version: 1
model: Net
steps:
- edit: slim
  request:
    target: ''
    amount: 0.25
    scope: group
    only: null
    scores: null
    indices: null
    multiple_of: 1
    inexact: false
    repair: false
  result:
    expects:
      shapes:
        embed.weight: [12, 8]
        attention.in_proj_weight: [24, 8]
        attention.in_proj_bias: [24]
        attention.out_proj.weight: [8, 8]
        attention.out_proj.bias: [8]
        blocks.0.0.weight: [16, 8]
        blocks.0.0.bias: [16]
        blocks.0.2.weight: [8, 16]
        blocks.0.2.bias: [8]
        blocks.1.0.weight: [16, 8]
        blocks.1.0.bias: [16]
        blocks.1.2.weight: [8, 16]
        blocks.1.2.bias: [8]
        blocks.2.0.weight: [16, 8]
        blocks.2.0.bias: [16]
        blocks.2.2.weight: [8, 16]
        blocks.2.2.bias: [8]
        conv.weight: [8, 8, 1]
        conv.bias: [8]
        norm.weight: [8]
        norm.bias: [8]
        norm.running_mean: [8]
        norm.running_var: [8]
        head.weight: [3, 8]
      blocks:
        blocks.0: 2
        blocks: 3
        blocks.1: 2
        blocks.2: 2
    groups:
      embed: [8, 6]
      attention: [4, 3]
      blocks.0.0: [16, 12]
      blocks.0.2: [8, 6]
      blocks.1.0: [16, 12]
      blocks.1.2: [8, 6]
      blocks.2.0: [16, 12]
      blocks.2.2: [8, 6]
      conv: [8, 6]
    checks: [zeroing]
    kept:
    - [1, 2, 3, 4, 5, 7]
    - [0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 12, 13, 16, 17, 18, 19, 20, 21]
    - [0, 1, 2, 3, 4, 5]
    - [0, 1, 2, 5, 8, 9, 10, 11, 12, 13, 14, 15]
    - [1, 3, 4, 5, 6, 7]
    - [0, 1, 3, 5, 6, 8, 9, 10, 11, 12, 13, 15]
    - [1, 2, 3, 4, 5, 6]
    - [0, 1, 2, 3, 5, 6, 7, 10, 11, 12, 13, 15]
    - [0, 3, 4, 5, 6, 7]
    - [0, 1, 3, 5, 6, 7]
    tensors:
      embed.weight:
        shape: [12, 8]
        kept: [null, 0]
      attention.in_proj_weight:
        shape: [24, 8]
        kept: [1, 0]
      attention.in_proj_bias:
        shape: [24]
        kept: [1]
      attention.out_proj.weight:
        shape: [8, 8]
        kept: [0, 2]
      attention.out_proj.bias:
        shape: [8]
        kept: [0]
      blocks.0.0.weight:
        shape: [16, 8]
        kept: [3, 0]
      blocks.0.0.bias:
        shape: [16]
        kept: [3]
      blocks.0.2.weight:
        shape: [8, 16]
        kept: [4, 3]
      blocks.0.2.bias:
        shape: [8]
        kept: [4]
      blocks.1.0.weight:
        shape: [16, 8]
        kept: [5, 4]
      blocks.1.0.bias:
        shape: [16]
        kept: [5]
      blocks.1.2.weight:
        shape: [8, 16]
        kept: [6, 5]
      blocks.1.2.bias:
        shape: [8]
        kept: [6]
      blocks.2.0.weight:
        shape: [16, 8]
        kept: [7, 6]
      blocks.2.0.bias:
        shape: [16]
        kept: [7]
      blocks.2.2.weight:
        shape: [8, 16]
        kept: [8, 7]
      blocks.2.2.bias:
        shape: [8]
        kept: [8]
      conv.weight:
        shape: [8, 8, 1]
        kept: [9, 8]
      conv.bias:
        shape: [8]
        kept: [9]
      norm.weight:
        shape: [8]
        kept: [9]
      norm.bias:
        shape: [8]
        kept: [9]
      norm.running_mean:
        shape: [8]
        kept: [9]
      norm.running_var:
        shape: [8]
        kept: [9]
      head.weight:
        shape: [3, 8]
        kept: [null, 9]
    sizes:
      head:
        in_features: 6
      norm:
        num_features: 6
      conv:
        out_channels: 6
        in_channels: 6
      blocks.2.2:
        out_features: 6
        in_features: 12
      blocks.2.0:
        out_features: 12
        in_features: 6
      blocks.1.2:
        out_features: 6
        in_features: 12
      blocks.1.0:
        out_features: 12
        in_features: 6
      blocks.0.2:
        out_features: 6
        in_features: 12
      blocks.0.0:
        out_features: 12
        in_features: 6
      attention.out_proj:
        out_features: 6
        in_features: 6
      attention:
        embed_dim: 6
        num_heads: 3
        kdim: 6
        vdim: 6
      embed:
        embedding_dim: 6
    config: {}
- edit: remove
  request:
    target: blocks.1
  result:
    removed: [blocks.1]
    lengths:
      blocks: 3
    expects:
      shapes:
        blocks.1.0.weight: [12, 6]
        blocks.1.0.bias: [12]
        blocks.1.2.weight: [6, 12]
        blocks.1.2.bias: [6]
      blocks:
        blocks.1: 2
        blocks: 3
    renamed:
      blocks.2: blocks.1
    sizes: {}
    lists: []
    config: {}
- edit: replace_head
  request:
    num_classes: 5
    target: null
    seed: 1791362862
  result:
    layers:
      head:
        layer: Linear
        arguments:
          in_features: 6
          out_features: 5
          bias: true
