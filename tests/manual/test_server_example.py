"""examples/support_desk.py, served by uvicorn and killed."""

import json
import os
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
import standardwebhooks

from tests.support.served import ROOT, eventually
from tests.support.strict_server import MODELS, Call, StrictServer

SECRET = "whsec_" + "c2VjcmV0" * 4
CARD = "4111 1111 1111 1111"


@contextmanager
def receiver():
    """It verifies each webhook, and answers 503 until its `up` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, up = self.rfile.read(int(self.headers["Content-Length"])), server.up
            server.notices.append((up, standardwebhooks.Webhook(SECRET).verify(body, dict(self.headers))["data"]))
            self.send_response(204 if up else 503)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.up, server.notices = False, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def running(folder, listener, environment):
    """Leaving the block kills the desk."""
    command = [sys.executable, "-m", "uvicorn", "--app-dir", ROOT / "examples", "--factory", "support_desk:app"]
    command += ["--fd", str(listener.fileno()), "--log-level", "warning"]
    with subprocess.Popen(command, cwd=folder, env=os.environ | environment, pass_fds=[listener.fileno()]) as process:
        try:
            yield
        finally:
            process.kill()


def script(seen):
    """The model asks for the whole price of the order that the customer names, and then repeats what it is told."""
    order = next(order for order in (1002, 1003) if str(order) in seen.items[0].text)
    if not seen.replies:
        return Call("refund", {"order": order, "cents": {1002: 48000, 1003: 9000}[order], "reason": "damage"})
    return seen.results[-1].text


@pytest.mark.slow
def test_the_desk_survives_kills(tmp_path):
    with StrictServer(script) as model, receiver() as managers, socket.create_server(("127.0.0.1", 0)) as listener:
        environment = model.env() | {
            "OUTLAST_MODEL": MODELS["openai-chat"],
            "OUTLAST_STORE": str(tmp_path / "store"),
            "SUPPORT_WEBHOOK": f"http://127.0.0.1:{managers.server_port}/",
            "OUTLAST_WEBHOOK_SECRET": SECRET,
        }

        def call(user, method, path, body=None):
            url, headers = (
                f"http://127.0.0.1:{listener.getsockname()[1]}{path}",
                {"Authorization": f"Bearer {user}-token"},
            )
            return httpx2.request(method, url, json=body, headers=headers, timeout=120)

        def say(user, id, text):
            message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": text}]}
            return call(user, "POST", "/chat", {"id": id, "messages": [message]})

        with running(tmp_path, listener, environment):
            assert say("nobody", "ann", "Hello").status_code == 401
            assert "tool-approval-request" in say("ann", "ann", f"Refund order 1002 to {CARD}.").text
            eventually(lambda: managers.notices)

        managers.up = True
        with running(tmp_path, listener, environment):
            [notice] = eventually(lambda: [notice for taken, notice in managers.notices if taken])
            assert (notice["id"], notice["context"]) == (managers.notices[0][1]["id"], {"user": "C-17"})
            approve = f"/sessions/ann/pending/{notice['pending']['id']}/approve"
            lowered = {"arguments": notice["pending"]["arguments"] | {"cents": 20000}}
            statuses = [call(user, "POST", approve, lowered).status_code for user in ("ann", "bob", "maria")]
            assert statuses == [403, 404, 202]

        with running(tmp_path, listener, environment):
            # The kill may have left the approval in the inbox, where the runner has yet to find it.
            eventually(lambda: '"status":"completed"' in call("ann", "GET", "/chat/ann/stream").text)
            asked, answer = call("ann", "GET", "/chat/ann").json()["messages"]
            assert asked["parts"] == [{"type": "text", "text": "Refund order 1002 to [card]."}]
            assert "Refunded 20000 cents" in answer["parts"][-1]["text"]
            assert call("ann", "GET", "/sessions/ann").json()["usage"]["dollars"] > 0
            # Bob's plan has a lower limit, and not even an approval gets him Ann's order.
            assert "tool-approval-request" in say("bob", "own", "Refund order 1003.").text
            say("bob", "other", "Refund order 1002.")
            for kind in "repeat", "approval":
                [pending] = call("bob", "GET", "/sessions/other/pending").json()["pending"]
                assert (pending["kind"], pending["earlier"]) == (kind, None)
                call("maria", "POST", f"/sessions/other/pending/{pending['id']}/approve")
                streamed = call("bob", "GET", "/chat/other/stream").text
            assert "There is no order 1002" in streamed

    with closing(sqlite3.connect(tmp_path / "support.db")) as db:
        assert db.execute("select order_id, cents, paid_with from refunds").fetchall() == [(1002, 20000, "pay-key-ann")]
    stored = b"".join(path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file()).decode("latin-1")
    assert json.dumps("maria") in stored and CARD not in stored and "pay-key" not in stored
    assert model.refusals == []
