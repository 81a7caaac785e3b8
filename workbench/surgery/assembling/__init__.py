"""New models from the parts of another: students and feature extractors."""
