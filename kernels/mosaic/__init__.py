"""What a kernel is written with: launches, memory, registers, barriers, pipelines and engines.

The XLA backend shares `indices`, `sizes`, `primitives`, `registers`, `libdevice` and `reductions`.
The other modules import Pallas, so they are imported only once a kernel is wanted.
"""
