"""What is known of Hugging Face tokenizers: which tokens a smaller one needs, and how to make it."""
