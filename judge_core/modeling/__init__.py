"""Model loading and forward passes, shared by training and inference."""
