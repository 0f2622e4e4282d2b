"""The closed-form fit: ridge regression on the hidden states of a frozen, truncated base model."""
