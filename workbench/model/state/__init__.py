"""What stays on a model after an edit: masks, frozen rows and statistics, LoRA, and layers of our own."""
