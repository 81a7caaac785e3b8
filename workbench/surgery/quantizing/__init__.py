"""Quantisation: choosing grids for weights, and rounding onto them."""
