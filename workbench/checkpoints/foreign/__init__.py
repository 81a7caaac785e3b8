"""Tensors whose names and layouts are those of another runtime, paired with a model's or a checkpoint's."""
