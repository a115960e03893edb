"""The MLIR and PTX behind our primitives. `intrinsics` has what the rules share."""
