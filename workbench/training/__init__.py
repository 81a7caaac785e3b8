"""What a training loop needs after surgery."""
