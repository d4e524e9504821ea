"""Monteq learns policies by Monte Carlo."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from monteq.client import Client

__all__ = ["Client"]


def __getattr__(name: str) -> type[Client]:
    """Import `Client` on first access, so that the command line starts quickly."""
    if name != "Client":
        raise AttributeError(f"module 'monteq' has no attribute {name!r}")
    from monteq.client import Client

    return Client
