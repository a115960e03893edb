"""Attention over keys that are split among devices or calls, and the merging of its parts."""
