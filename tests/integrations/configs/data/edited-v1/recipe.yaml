format: workbench-recipe
version: 1
model: Qwen3ForCausalLM
steps:
- edit: remove
  request:
    target: model.layers.0
  result:
    removed: [model.layers.0]
    lengths:
      model.layers: 3
    expects:
      shapes:
        model.layers.0.self_attn.q_proj.weight: [8, 8]
        model.layers.0.self_attn.k_proj.weight: [4, 8]
        model.layers.0.self_attn.v_proj.weight: [4, 8]
        model.layers.0.self_attn.o_proj.weight: [8, 8]
        model.layers.0.self_attn.q_norm.weight: [4]
        model.layers.0.self_attn.k_norm.weight: [4]
        model.layers.0.mlp.gate_proj.weight: [8, 8]
        model.layers.0.mlp.up_proj.weight: [8, 8]
        model.layers.0.mlp.down_proj.weight: [8, 8]
        model.layers.0.input_layernorm.weight: [8]
        model.layers.0.post_attention_layernorm.weight: [8]
      blocks:
        model.layers: 3
      config:
        chunk_size_feed_forward: 0
        vocab_size: 16
        hidden_size: 8
        intermediate_size: 8
        num_hidden_layers: 3
        num_attention_heads: 2
        num_key_value_heads: 1
        head_dim: 4
        max_window_layers: 28
    renamed:
      model.layers.1: model.layers.0
      model.layers.2: model.layers.1
    sizes:
      model.layers.0.self_attn:
        layer_idx: 0
      model.layers.1.self_attn:
        layer_idx: 1
    lists: []
    config:
      ? ''
      : num_hidden_layers: 2
        layer_types: [sliding_attention, full_attention]
    from_pretrained: true
- edit: duplicate
  request:
    target: model.layers.1
    times: 1
    share: false
  result:
    blocks: [model.layers.1]
    config:
      ? ''
      : num_hidden_layers: 3
        layer_types: [sliding_attention, full_attention, full_attention]
- edit: slim
  request:
    target: ''
    amount: 0.5
    scope: group
    only: [MLP units]
    scores: null
    indices: null
    multiple_of: 1
    inexact: false
    repair: false
  result:
    expects:
      shapes:
        model.layers.0.mlp.gate_proj.weight: [8, 8]
        model.layers.0.mlp.up_proj.weight: [8, 8]
        model.layers.0.mlp.down_proj.weight: [8, 8]
        model.layers.1.mlp.gate_proj.weight: [8, 8]
        model.layers.1.mlp.up_proj.weight: [8, 8]
        model.layers.1.mlp.down_proj.weight: [8, 8]
        model.layers.2.mlp.gate_proj.weight: [8, 8]
        model.layers.2.mlp.up_proj.weight: [8, 8]
        model.layers.2.mlp.down_proj.weight: [8, 8]
      blocks:
        model.layers: 3
      config:
        chunk_size_feed_forward: 0
        vocab_size: 16
        hidden_size: 8
        intermediate_size: 8
        num_hidden_layers: 3
        num_attention_heads: 2
        num_key_value_heads: 1
        head_dim: 4
        max_window_layers: 28
    from_pretrained: true
    groups:
      model.layers.0.mlp.gate_proj: [8, 4]
      model.layers.1.mlp.gate_proj: [8, 4]
      model.layers.2.mlp.gate_proj: [8, 4]
    checks: [zeroing]
    kept:
    - [0, 3, 6, 7]
    - [0, 1, 4, 5]
    tensors:
      model.layers.0.mlp.gate_proj.weight:
        shape: [8, 8]
        kept: [0]
      model.layers.0.mlp.up_proj.weight:
        shape: [8, 8]
        kept: [0]
      model.layers.0.mlp.down_proj.weight:
        shape: [8, 8]
        kept: [null, 0]
      model.layers.1.mlp.gate_proj.weight:
        shape: [8, 8]
        kept: [1]
      model.layers.1.mlp.up_proj.weight:
        shape: [8, 8]
        kept: [1]
      model.layers.1.mlp.down_proj.weight:
        shape: [8, 8]
        kept: [null, 1]
      model.layers.2.mlp.gate_proj.weight:
        shape: [8, 8]
        kept: [1]
      model.layers.2.mlp.up_proj.weight:
        shape: [8, 8]
        kept: [1]
      model.layers.2.mlp.down_proj.weight:
        shape: [8, 8]
        kept: [null, 1]
    sizes:
      model.layers.2.mlp.down_proj:
        in_features: 4
      model.layers.2.mlp.up_proj:
        out_features: 4
      model.layers.2.mlp.gate_proj:
        out_features: 4
      model.layers.1.mlp.down_proj:
        in_features: 4
      model.layers.1.mlp.up_proj:
        out_features: 4
      model.layers.1.mlp.gate_proj:
        out_features: 4
      model.layers.0.mlp.down_proj:
        in_features: 4
      model.layers.0.mlp.up_proj:
        out_features: 4
      model.layers.0.mlp.gate_proj:
        out_features: 4
      model.layers.0.mlp:
        intermediate_size: 4
      model.layers.1.mlp:
        intermediate_size: 4
      model.layers.2.mlp:
        intermediate_size: 4
    config:
      ? ''
      : intermediate_size: 4
- edit: resize_embedding
  request:
    num_tokens: 12
    target: null
    train_new: false
    seed: 1152394205
  result:
    layers: [model.embed_tokens, lm_head]
    from: 16
