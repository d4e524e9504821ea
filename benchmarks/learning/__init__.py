"""The sample-efficiency benchmark: `make bench-learning`."""
