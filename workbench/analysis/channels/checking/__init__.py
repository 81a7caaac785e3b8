"""Tries a cut on stand-in tensors, finds new values for attributes such as `num_heads`, and checks the result."""
