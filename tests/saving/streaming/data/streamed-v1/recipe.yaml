format: workbench-recipe
version: 1
model: Sequential
steps:
- edit: prune
  request:
    target: ''
    amount: 0.5
    method: magnitude
    scope: layer
    pattern: null
    seed: null
  result:
    zeros:
      0.weight: 2
    expects:
      shapes:
        0.weight: [2, 2]
      blocks:
        ? ''
        : 1
- edit: freeze
  request:
    target: 0.bias
    statistics: true
  result:
    parameters: [0.bias]
    norms: []
