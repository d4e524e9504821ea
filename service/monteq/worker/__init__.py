"""The worker: applies stored batches to learners."""
