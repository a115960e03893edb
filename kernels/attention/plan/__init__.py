"""What is settled before a backend runs: the problem, a policy and the tiles to visit."""
