format: workbench-recipe
version: 1
model: Net
steps:
- edit: add_lora
  request:
    target: blocks
    rank: 2
    alpha: 2.0
    dropout: 0.0
    also_train: null
    freeze: true
    seed: 1881648782
  result:
    layers:
      blocks.0.0: null
      blocks.0.2: null
      blocks.1.0: null
      blocks.1.2: null
      blocks.2.0: null
      blocks.2.2: null
