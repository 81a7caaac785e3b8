"""Writing safetensors files one tensor at a time."""
