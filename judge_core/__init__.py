"""Data types, file readers, prompts and model code that the other packages share."""
