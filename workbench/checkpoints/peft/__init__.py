"""peft's folders of LoRA adapters: reading, writing, and extracting one from two checkpoints."""
