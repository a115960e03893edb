"""The XLA backend: the same tiles and online softmax, in plain JAX loops."""
