"""The kernel that lists the tiles to visit, when the mask is not known while tracing."""
