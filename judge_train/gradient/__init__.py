"""LoRA training by gradient descent."""
