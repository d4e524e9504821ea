"""Dynamic programming on known or estimated dynamics: exact values and optimal policies."""
