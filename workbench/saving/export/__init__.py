"""Writing a model as a `torch.export` program or as ONNX, and checking the file by running it."""
