"""Weights that are stored as several tensors: codes and scales, `weight_g` and `weight_v`, LoRA factors."""
