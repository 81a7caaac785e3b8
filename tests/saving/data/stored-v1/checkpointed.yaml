format: workbench-recipe
version: 1
model: Net
steps:
- edit: checkpoint_activations
  request:
    target: blocks
    every: null
    flatten: false
    skip_last: false
  result:
    layers: [blocks.0, blocks.1, blocks.2]
