"""A product's own app, with the shop mounted in it behind a cookie: python -m tests.support.host --port N"""

import socket
import sys
from typing import Annotated

import uvicorn
from fastapi import Cookie, FastAPI, HTTPException

from outlast.server import create_app
from tests.support.shop import agent


def staff_only(user: Annotated[str, Cookie()] = ""):
    if user != "staff":
        raise HTTPException(403, "Staff only.")


if __name__ == "__main__":
    agents = create_app(agent, check=staff_only)
    host = FastAPI(lifespan=agents.lifespan)
    host.mount("/ops/agents", agents)
    listener = socket.create_server(("127.0.0.1", int(sys.argv[-1])))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/ops/agents/", flush=True)
    uvicorn.Server(uvicorn.Config(host, log_level="warning")).run([listener])
