"""What pruning or slimming each layer alone does to the metric."""
