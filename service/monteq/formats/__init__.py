"""Wire formats: readers that convert each to a `Batch`, and the Arrow writer."""
