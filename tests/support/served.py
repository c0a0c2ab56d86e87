"""The shop agent, served by a real process."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx2

from tests.support import forks

TOKEN = "test-token"
ROOT = Path(__file__).parents[2]
OUTLAST = str(Path(sys.executable).with_name("outlast"))
SERVE = (OUTLAST, "serve", "-A", "tests.support.shop:agent")


def eventually(look):
    """The first true value that `look` gives."""
    deadline = time.monotonic() + 60
    while not (value := look()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.03)
    return value


def frames(response):
    """Each server-sent event, as a dict of its fields."""
    frame = {}
    for line in response.iter_lines():
        if not line and frame:
            yield {**frame, "data": json.loads(frame["data"])}
            frame = {}
        elif line and not line.startswith(":"):
            name, _, value = line.partition(": ")
            frame[name] = value


class Served:
    def __init__(self, folder, *options, store=None, command=SERVE, token=TOKEN):
        self.folder, self.store, self._token = folder, store or str(folder / "store"), token
        self._command, self._port = [*command, *options], "0"
        self.start()

    def start(self):
        with open(self.folder / "log", "a") as log:
            self.process = forks.Popen(
                [*self._command, "--port", self._port],
                cwd=ROOT,
                env={**os.environ, "SHOP": str(self.folder), "OUTLAST_TOKEN": self._token, "OUTLAST_STORE": self.store},
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                preload=["outlast.server", "outlast.journal.postgres", "outlast.testing", "uvicorn"],
            )
        found = re.search(r"(http://127\.0\.0\.1:(\d+)/[^#\s]*)\S*", self.process.stdout.readline())
        assert found, self.log
        self.link, self.url, self._port = found[0], found[1], found[2]
        self.client = httpx2.Client(base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)
        self.client.get("health").raise_for_status()

    def kill(self):
        self.process.kill()
        self.process.communicate()
        self.client.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def effects(self):
        path = self.folder / "effects"
        return path.read_text().splitlines() if path.exists() else []

    def release(self):
        (self.folder / "go").touch()

    def send(self, id, text, key=None):
        headers = {"Idempotency-Key": key} if key else {}
        return self.client.post(f"sessions/{id}/messages", json={"text": text}, headers=headers)

    def get(self, path, **params):
        return self.client.get(path, params=params).raise_for_status().json()

    def settled(self, id, state="completed"):
        def look():
            session = self.get(f"sessions/{id}")
            return session["state"] == state and (state == "failed" or not session["runnable"]) and session

        return eventually(look)

    def run(self, id, text, state="completed"):
        self.send(id, text).raise_for_status()
        return self.settled(id, state)

    def events(self, id):
        return list(frames(self.client.get(f"sessions/{id}/events?follow=false")))
