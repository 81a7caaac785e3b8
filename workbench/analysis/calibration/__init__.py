"""Statistics of each layer's inputs and outputs on calibration data."""
