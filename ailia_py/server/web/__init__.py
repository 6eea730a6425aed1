"""The HTTP server."""

from .app import create_app
from .server import Server, listen

__all__ = ["Server", "create_app", "listen"]
