"""The forward kernel, which also decodes."""
