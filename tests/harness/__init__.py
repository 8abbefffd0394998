"""Stand-ins for a GPU, and the helpers that tests and benchmarks share."""
