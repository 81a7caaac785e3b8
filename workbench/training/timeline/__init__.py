"""A whole run from its folder of checkpoints: their order, their metrics, and what each layer did."""
