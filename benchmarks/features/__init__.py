"""Benchmarks of `fitted_q` on tasks whose states have several measurements."""
