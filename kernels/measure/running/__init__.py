"""How programs are run and timed: the timing method, a worker process, and races in it."""
