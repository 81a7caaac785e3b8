format: workbench-recipe
version: 1
model: Net
steps:
- edit: factorize
  request:
    target: [blocks.0.0, attention.out_proj]
    rank: 2
    energy: null
  result:
    ranks:
      attention.out_proj: 2
      blocks.0.0: 2
    with_weight: [attention.out_proj]
    errors:
      attention.out_proj: 0.644535
      blocks.0.0: 0.714011
