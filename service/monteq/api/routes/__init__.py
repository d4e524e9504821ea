"""Ordinary FastAPI routes, a module for each resource. See also `fast_path.py`."""
