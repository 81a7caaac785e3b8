"""A folder that plain transformers or diffusers loads, from an edited model."""
