"""The bank behind `identify`, where the tests' token is the operator olga: python -m ... --port N"""

import socket
import sys

import uvicorn

from outlast.server import Caller, create_app
from tests.support.bank import agent
from tests.support.served import TOKEN


def identify(request):
    return Caller("olga", operator=True) if request.headers.get("authorization") == f"Bearer {TOKEN}" else None


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[-1])))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
    uvicorn.Server(uvicorn.Config(create_app(agent, identify=identify), log_level="warning")).run([listener])
