format: workbench-recipe
version: 1
model: Net
steps:
- edit: insert
  request:
    layer:
      layer: Tanh
      arguments: {}
    before: head
    after: null
    name: null
    options: {}
    seed: 1286479975
  result:
    layers:
      head:
        layer: Tanh
        arguments: {}
    exact: true
    extended: false
- edit: duplicate
  request:
    target: blocks.0
    times: 1
    share: true
  result:
    blocks: [blocks.0]
    config: {}
