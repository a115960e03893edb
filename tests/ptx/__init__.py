"""Executes the PTX that kernels compile to, on a CPU.

`docs/internals.md` says what that can and cannot show.
"""
