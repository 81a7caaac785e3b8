format: workbench-recipe
version: 1
model: Net
steps:
- edit: add_lora
  request:
    target: attention
    rank: 2
    alpha: 2.0
    dropout: 0.0
    also_train: null
    freeze: true
    seed: 1575920291
  result:
    layers:
      attention: attention
      attention.out_proj: attention
