format: workbench-recipe
version: 1
model: Sequential
steps:
- edit: add_lora
  request:
    target: '1'
    rank: 1
    alpha: 2.0
    dropout: 0.0
    also_train: null
    freeze: true
    seed: 0
  result:
    layers:
      '1': null
- edit: resize_embedding
  request:
    num_tokens: 5
    target: null
    train_new: true
    seed: 0
  result:
    layers: ['0', '2']
    from: 4
