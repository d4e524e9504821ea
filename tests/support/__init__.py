"""Real processes and databases for the tests and the benchmarks."""
