"""The attention kernels. `forward/kernel.py` and `backward/kernel.py` have the algorithms."""
