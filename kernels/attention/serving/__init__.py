"""Serving: attention over a paged cache, and appending to that cache."""
