"""Looking at models and tensors. Nothing here changes them."""
