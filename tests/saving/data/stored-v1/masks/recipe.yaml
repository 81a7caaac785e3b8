format: workbench-recipe
version: 1
model: Net
steps:
- edit: prune
  request:
    target: blocks
    amount: 0.5
    method: magnitude
    scope: layer
    pattern: null
    seed: null
  result:
    zeros:
      blocks.0.0.weight: 64
      blocks.0.2.weight: 64
      blocks.1.0.weight: 64
      blocks.1.2.weight: 64
      blocks.2.0.weight: 64
      blocks.2.2.weight: 64
    expects:
      shapes:
        blocks.0.0.weight: [16, 8]
        blocks.0.2.weight: [8, 16]
        blocks.1.0.weight: [16, 8]
        blocks.1.2.weight: [8, 16]
        blocks.2.0.weight: [16, 8]
        blocks.2.2.weight: [8, 16]
      blocks:
        blocks.0: 2
        blocks: 3
        blocks.1: 2
        blocks.2: 2
- edit: freeze
  request:
    target: norm
    statistics: true
  result:
    parameters: [norm.weight, norm.bias]
    norms: [norm]
- edit: freeze_rows
  request:
    target: embed
    rows:
      ranges:
      - [0, 2]
  result:
    frozen:
      embed.weight:
        ranges:
        - [0, 2]
