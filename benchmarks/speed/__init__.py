"""Throughput and latency benchmarks of each interface: `make bench`."""
