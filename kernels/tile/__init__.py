"""The pieces that kernels are built from.

Each works alike inside a kernel and on an ordinary array.
"""
