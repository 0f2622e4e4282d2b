"""Converts items to prompt text, and prompt text to token ids."""
