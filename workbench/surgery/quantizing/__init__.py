"""Quantization: choosing grids for weights, and rounding onto them."""
