format: workbench-recipe
version: 1
model: Net
steps:
- edit: slim
  request:
    target: ''
    amount: 0.5
    scope: group
    only: [heads]
    scores: null
    indices: null
    multiple_of: 1
    inexact: false
    repair: false
  result:
    expects:
      shapes:
        attention.in_proj_weight: [24, 8]
        attention.in_proj_bias: [24]
        attention.out_proj.weight: [8, 8]
    groups:
      attention: [4, 2]
    checks: [zeroing]
    kept:
    - [0, 1, 4, 5, 8, 9, 12, 13, 16, 17, 20, 21]
    - [0, 1, 4, 5]
    tensors:
      attention.in_proj_weight:
        shape: [24, 8]
        kept: [0]
      attention.in_proj_bias:
        shape: [24]
        kept: [0]
      attention.out_proj.weight:
        shape: [8, 8]
        kept: [null, 1]
    sizes:
      attention.out_proj:
        in_features: 4
      attention:
        num_heads: 2
    config: {}
