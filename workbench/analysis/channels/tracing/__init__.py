"""Follows the indices of a model's tensors through the operators that really run."""
