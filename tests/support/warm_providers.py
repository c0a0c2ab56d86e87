"""Importing this runs one turn on each protocol, since the SDKs load much of themselves only on first use."""

import os
import tempfile
from unittest.mock import patch

from outlast import Agent
from tests.support.strict_server import MODELS, StrictServer


def look_up(order: int) -> str:
    return "Found."


with StrictServer() as server, patch.dict(os.environ, server.env()), tempfile.TemporaryDirectory() as folder:
    for model in MODELS.values():
        Agent(model, tools=[look_up]).run_sync("Hello.", store=folder)
