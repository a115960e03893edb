"""Evaluates a callback's program inside a kernel, with the results that `jnp` gives."""
