"""The HTTP API and the operator's page."""

from importlib.util import find_spec

from outlast.errors import MissingExtra

if not all(map(find_spec, ("fastapi", "jinja2", "uvicorn"))):
    raise MissingExtra("server")

from outlast.server.app import App, create_app
from outlast.server.callers import Caller

__all__ = ["App", "Caller", "create_app"]
