"""The Flask example under real gunicorn, judged by the refunds that it wrote."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx2
import pytest

from tests.support.command import ROOT, wait_for
from tests.support.strict_server import MODELS, Call, StrictServer

pytestmark = pytest.mark.slow
WORKERS = {"sync": ["--workers=2"], "threads": ["--threads=16"], "gevent": ["--worker-class=gevent"]}


def script(seen):
    order = int(seen.last.text) if not seen.replies else None
    return "Done." if order is None else Call("refund", {"order": order, "dollars": 5})


@contextmanager
def gunicorn(folder, options, **env):
    """Gives a function that posts to a ticket. Leaving the block is `kill -9` for the master and its workers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", f"--bind=fd://{listener.fileno()}", "--timeout=120", *options]
        process = subprocess.Popen(
            [*command, "--no-control-socket", f"--pythonpath={ROOT}/examples", "flask_refunds:app"],
            cwd=folder,
            env=os.environ | {"OUTLAST_MODEL": MODELS["openai-chat"]} | env,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with httpx2.Client(base_url=address, timeout=120, trust_env=False) as client:
            yield process, client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def ask(client, order):
    return client.post(f"/tickets/t{order}", data={"text": str(order)}, headers={"Idempotency-Key": "1"})


def refunded(folder):
    ledger = folder / "ledger.txt"
    return sorted(int(line.split()[1]) for line in ledger.read_text().splitlines()) if ledger.exists() else []


@pytest.mark.parametrize(
    ("worker", "any_store"), [*((each, "files") for each in WORKERS), ("gevent", "postgres")], indirect=["any_store"]
)
def test_a_kill_half_way_and_double_clicks_refund_each_order_once(tmp_path, worker, any_store):
    orders, at_once = range(12), 2 if worker == "sync" else 6
    with StrictServer(script) as model, ThreadPoolExecutor(24) as users:
        env = model.env() | {"OUTLAST_STORE": any_store}
        with gunicorn(tmp_path, WORKERS[worker], REFUND_PAUSE="100", **env) as (process, client):
            cut_off = [users.submit(ask, client, order) for order in orders[:at_once]]
            wait_for(lambda: len(refunded(tmp_path)) == at_once, process)
            os.killpg(process.pid, signal.SIGKILL)
            assert all(isinstance(each.exception(), httpx2.TransportError) for each in cut_off)
        with gunicorn(tmp_path, WORKERS[worker], REFUND_PAUSE="0.3", **env) as (_, client):
            answers = users.map(lambda order: ask(client, order).json(), sorted([*orders, *orders]))
            assert list(answers) == [{"status": "completed", "answer": "Done."}] * 24
            assert client.get("/tickets/t0").json()["answer"] == "Done."
            assert set(client.get("/tickets").json()) == {f"t{order}" for order in orders}
    assert refunded(tmp_path) == list(orders) and model.refusals == []


def test_a_preloaded_app_under_gevent_is_refused_before_anything_runs(tmp_path, outlast_store):
    with StrictServer(script) as model, gunicorn(tmp_path, [*WORKERS["gevent"], "--preload"], **model.env()) as served:
        assert ask(served[1], 1).json() == {"error": "UsageError"}
    assert model.requests == [] and list(outlast_store.iterdir()) == []
