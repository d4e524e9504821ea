"""Blocking functions that implement each resource. The API and the worker call them."""
