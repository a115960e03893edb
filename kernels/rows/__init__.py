"""Softmax, reductions and elementwise functions. Each configures `skeleton.py`."""
