"""A model's tree of layers, their kinds, heads and blocks, and the targets that pick them."""
