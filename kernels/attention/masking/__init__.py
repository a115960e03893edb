"""Masks, scores and dropout: each has one definition, which all backends evaluate."""
