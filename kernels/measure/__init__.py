"""Tools that take a user's whole function: `explain`, `check`, `benchmark` and `tune`."""
