"""Spaces, MDPs and batches. The light client ships this package."""
