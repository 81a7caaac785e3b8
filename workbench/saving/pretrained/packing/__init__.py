"""Quantized weights in the compressed-tensors format, which transformers and vLLM read."""
