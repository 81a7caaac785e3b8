"""Running a model on calibration data, layer by layer, and summing what its weights meet."""
