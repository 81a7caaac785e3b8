"""One reader for each file format. Each returns plain data in which tensors are `StoredTensor`s, and reads none."""
