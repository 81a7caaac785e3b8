"""Measurements of a running model: activations, gradients, drift, latency and the user's metric."""
