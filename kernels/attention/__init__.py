"""Flash attention: masks and scores, the schedule of tiles, the kernels and the XLA backend."""
