"""Runs queued containers on cloud VMs that it creates, packs and destroys.

The names in `__all__` are the public Python client. Every other module is private.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dispatch.client import Client, Container, Refused, ServiceError, Unreachable

__all__ = ["Client", "Container", "Refused", "ServiceError", "Unreachable"]


def __getattr__(name: str) -> Any:
    """Imports the client on first use, so that our other modules load without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module("dispatch.client"), name)
