"""How a run is carried out: its options, its jobs, and the child processes that do them."""
