"""Which code runs a call: the backends, the GPUs and `explain`."""
