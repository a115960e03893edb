"""Losses, from logits or from the hidden states and weights that make them."""
