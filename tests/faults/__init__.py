"""Process, database and disk faults. Every acknowledged batch must be applied exactly once."""
