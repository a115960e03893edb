"""What is settled before a row kernel runs: the geometry of a pass, and its tiling."""
