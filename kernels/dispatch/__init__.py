"""Which code runs a call: backends, GPUs, policies, the user's tuning and `explain`."""
