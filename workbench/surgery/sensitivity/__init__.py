"""What pruning or slimming each layer alone would cost."""
