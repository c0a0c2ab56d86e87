"""`outlast doctor`, against servers that play a healthy model and each kind of broken one."""

import json
import sys

import pytest
from typer.testing import CliRunner

from outlast.cli.commands import app
from outlast.errors import UsageError
from tests.models.test_provider_moves import PROVIDERS
from tests.support.strict_gemini import StrictGemini
from tests.support.strict_server import MODELS, Call, Fail, Hang, StrictServer

FRONT, BACK = Call("door_code", {"door": "front"}), Call("door_code", {"door": "back"})
CHAT = MODELS["openai-chat"]


def check_of(seen):
    if seen.items[0].attachments:
        return "image"
    checks = {"door_code": "parallel calls", "refund": "interrupted call", "clock": "typed output"}
    return checks[seen.tools[0]] if seen.tools else "text"


def healthy(seen):
    return {
        "text": "Hello.",
        "parallel calls": " and ".join(result.text for result in seen.results) or [FRONT, BACK],
        "interrupted call": "No.",
        "image": "Green.",
        "typed output": '{"city": "Paris", "in_europe": true}',
    }[check_of(seen)]


def doctor(*arguments):
    done = CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)
    return done.exit_code, done.stdout


def findings(*arguments):
    code, printed = doctor(*arguments, "--json")
    report = json.loads(printed)
    assert code == (0 if report["ok"] else 1)
    return {check["check"]: (check["status"], check["detail"]) for check in report["checks"]}, report["ok"]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_healthy_model_passes_in_six_requests_and_nothing_is_stored(monkeypatch, tmp_path, provider):
    monkeypatch.chdir(tmp_path)
    with (StrictGemini if provider == "gemini" else StrictServer)(healthy, thinking=True) as server:
        server.patch(monkeypatch)
        code, printed = doctor(PROVIDERS[provider])
    *lines, summary = printed.splitlines()
    assert (code, [line.split()[0] for line in lines]) == (0, ["ok"] * 5), printed
    assert summary.startswith(f"{PROVIDERS[provider]}: no check failed.")
    assert (len(server.requests), server.refusals, list(tmp_path.iterdir())) == (6, [], [])
    [interrupted] = [seen for seen in server.requests if check_of(seen) == "interrupted call"]
    assert "may have run" in interrupted.results[0].text


@pytest.mark.parametrize(
    ("check", "script", "status", "words"),
    [
        ("parallel calls", ["I cannot."], "failed", "called no tool"),
        ("parallel calls", [[FRONT, BACK], "1 and 2"], "failed", "lacks a tool's result"),
        ("parallel calls", [Call("door_code", "{"), "Sorry."], "failed", "wrong arguments"),
        ("parallel calls", [FRONT, BACK, None], "warning", "both calls in one reply"),
        ("interrupted call", [Fail(400, "Roles must alternate.")], "failed", "Roles must alternate. (HTTP 400)"),
        ("interrupted call", [None, Call("refund", {"order": 7}), "Done."], "warning", "tried to repeat"),
        ("image", ["\x1b[2JRed."], "failed", "may not see images"),
        ("typed output", ["Paris."], "failed", "without an answer"),
        ("typed output", ["Paris.", None], "warning", "needed 2 tries"),
    ],
)
def test_what_is_broken_is_named_and_the_rest_still_runs(monkeypatch, check, script, status, words):
    def broken(seen):
        return (check_of(seen) == check and script[min(seen.replies, len(script) - 1)]) or healthy(seen)

    with StrictServer(broken) as server:
        server.patch(monkeypatch)
        found, ok = findings(CHAT)
    actual, detail = found.pop(check)
    assert (actual, ok) == (status, status != "failed"), detail
    assert words in detail and "withhold" not in detail
    assert {status for status, _ in found.values()} == {"ok"}


def test_a_wrong_key_or_a_silent_server_ends_the_examination(monkeypatch):
    with StrictServer(lambda seen: Hang("Hello.")) as server:
        server.patch(monkeypatch)
        silent, _ = findings(CHAT, "--timeout", "0.2")
        monkeypatch.setenv("OPENAI_API_KEY", "a-wrong-secret")
        code, printed = doctor(CHAT)
    assert "raise --timeout" in silent["text"][1]
    assert (code, [line.split()[0] for line in printed.splitlines()[:5]]) == (1, ["failed", *["skipped"] * 4])
    assert "refused the API key" in printed and "a-wrong-secret" not in printed


def test_an_agents_model_is_checked_without_its_tools(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.path", list(sys.path))
    source = f"from outlast import Agent\ndef deploy(): ...\nagent = Agent({CHAT!r}, tools=[deploy])\n"
    (tmp_path / "patient.py").write_text(source)
    with StrictServer(healthy) as server:
        server.patch(monkeypatch)
        assert findings("-A", f"{tmp_path}/patient.py:agent")[1]
    assert not any("deploy" in seen.tools for seen in server.requests)


@pytest.mark.parametrize("arguments", [[], ["nobody:x"], [CHAT, "-A", "a:b"]])
def test_one_model_must_be_named(arguments):
    with pytest.raises(UsageError, match="model"):
        doctor(*arguments)


def test_each_fallback_model_is_checked_alone(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "pair.py").write_text(f"from outlast import Agent\nagent = Agent([{CHAT!r}, 'openai-chat:gone'])\n")
    with StrictServer(lambda seen: Fail(404) if seen.body["model"] == "gone" else healthy(seen)) as server:
        server.patch(monkeypatch)
        code, printed = doctor("-A", f"{tmp_path}/pair.py:agent")
    assert code == 1
    assert f"{CHAT}: no check failed." in printed and "openai-chat:gone: failed: text." in printed
