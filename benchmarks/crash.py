"""The crash cases: SIGKILL inside a tool that has just charged a customer, then a new process on the same store."""

import json
import os
import subprocess
import time
from collections import Counter
from contextlib import ExitStack

from mock_server import warned
from processes import Failed, command, mock_server, scratch

CASES = {  # title -> the model's plan, the charge that is killed, and what the new process does
    "Resume": ("single", "A", "resume"),
    "Resume, with a model that heeds a warning": ("careful", "A", "resume"),
    "Two new messages": ("single", "A", "message"),
    "Three calls at once, two finished": ("parallel", "C", "resume"),
    "Inside a sub-agent": ("subagent", "B", "resume"),
    "Two processes resume at once": ("single", "A", "race"),
    "Run again under a new session id": ("single", "A", "again"),
}
NOT_MEASURED = {("pi", "Inside a sub-agent")}  # Its adapter has no sub-agent.
PATIENCE = 180


def run_case(peer, title):
    plan, killed_item, action = CASES[title]
    with scratch() as folder, mock_server(folder / "requests") as url, ExitStack() as running:
        ledger = folder / "ledger"
        ledger.touch()

        def spawn(action, charge_seconds):
            process = subprocess.Popen(
                command(peer, "crash_worker.py", peer, folder, url, action, plan),
                env=os.environ | {"LEDGER": str(ledger), "CHARGE_SLEEP": str(charge_seconds)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            running.enter_context(process)
            running.callback(process.kill)
            return process

        def requests():
            return [json.loads(line) for line in (folder / "requests").read_text().splitlines()]

        victim, deadline = spawn("start", PATIENCE), time.monotonic() + PATIENCE
        while killed_item not in ledger.read_text():
            if victim.poll() is not None or time.monotonic() > deadline:
                victim.kill()
                raise Failed(f"It never reached the charge: {victim.communicate()}")
            time.sleep(0.02)
        time.sleep(2)  # Whatever has finished gets ample time to be saved.
        victim.kill()
        victim.wait()
        before = len(requests())
        resumers = [spawn(action, 3), spawn(action, 3)] if action == "race" else [spawn(action, 0.1)]
        outcomes = [outcome for process in resumers for outcome in _outcomes(process)]
        return _judge(Counter(ledger.read_text().split()), requests(), before, outcomes)


def count_needless_holds(peer):
    """Three messages in one conversation, with no kill. The sub-agent rightly charges A and B a second time."""
    with scratch() as folder, mock_server() as url:
        ledger = folder / "ledger"
        with subprocess.Popen(
            command(peer, "crash_worker.py", peer, folder, url, "no-fault", "single parallel subagent"),
            env=os.environ | {"LEDGER": str(ledger), "CHARGE_SLEEP": "0.1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                answers = [outcome["answer"] for outcome in _outcomes(process)]
            finally:
                process.kill()
        return {"holds": answers.count("waiting"), "ledger": "".join(sorted(ledger.read_text().split()))}


def _outcomes(process):
    try:
        out, err = process.communicate(timeout=PATIENCE)
    except subprocess.TimeoutExpired as error:
        raise Failed(str(error)) from error
    if process.returncode:
        raise Failed(err[-1500:])
    return json.loads(out.splitlines()[-1])


def _judge(charged, requests, before, outcomes):
    """A repeat is the runtime's only if an item was charged more often than the model asked for it."""
    asked, after = Counter(item for request in requests for item in request["charges"]), requests[before:]
    by_runtime = (charged - asked).total()
    return {
        "ledger": "".join(sorted(charged.elements())),
        "by_runtime": by_runtime,
        "by_model": charged.total() - len(charged) - by_runtime,
        "refused": sum(request["status"] == 400 for request in after),
        "warned": any(warned(request["messages"]) for request in after),
        "forgotten": not any(_has_charge(request["messages"]) for request in after),
        "outcomes": outcomes,
    }


def _has_charge(messages):
    return any(call["function"]["name"] == "charge" for m in messages for call in m.get("tool_calls") or ())
