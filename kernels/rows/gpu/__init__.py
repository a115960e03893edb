"""The row kernels. `passes.py` has the algorithms."""
