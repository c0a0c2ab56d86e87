"""One Node process and one server for all the scenarios. Run `npm install` in this folder first."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.server.chat.tabs import DESK
from tests.support.served import Served

HERE = Path(__file__).parent


@pytest.fixture(scope="package")
def node():
    if not (HERE / "node_modules").exists() and not os.environ.get("CI"):
        pytest.skip("Run `npm install` in tests/server/chat.")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["node", "client.mjs"], cwd=HERE, text=True, **pipes) as process:

        def evaluate(code):
            print(code, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield evaluate
        process.kill()


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("chat"), command=DESK) as served:
        yield served
