"""What a model is, and how it may be touched."""
