format: workbench-recipe
version: 1
model: Net
steps:
- edit: insert
  request:
    layer:
      layer: Tanh
      arguments: {}
    before: null
    after: attention
    name: null
    options: {}
    seed: 1685785047
  result:
    layers:
      attention:
        layer: Tanh
        arguments: {}
    exact: true
    extended: false
