"""Runs kernels on the host.

It checks bounds, alignment and barriers' phases, but does not look for races.

JAX's Mosaic GPU interpreter runs an XLA program for each warpgroup, whose barrier waits block XLA's
thread pool and can starve it on a small computer. Here NumPy evaluates the kernel's jaxpr instead
and the warpgroups are coroutines, so nothing is compiled, runs repeat exactly, and a deadlock is an
error. A whole kernel is one host callback, which `checkpoint`, `shard_map` and dead-code
elimination treat as they treat a compiled kernel.
"""

from tilemax.kernels.mosaic.interpreter.callback import call

__all__ = ["call"]
