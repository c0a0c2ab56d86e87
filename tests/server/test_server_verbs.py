"""The verbs, in this process, on a server with one token."""

import json

import pytest

from outlast import Agent, Schedule, events
from outlast.testing import ScriptedModel
from tests.server.chat.desk import Desk, agent, serving

other = Agent(ScriptedModel(["From the other."]), name="other", schedules=[Schedule("yearly", "0 0 1 1 *", "Report.")])


@pytest.fixture
async def desk(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP", str(tmp_path))
    async with serving(tmp_path / "store", [agent, other], token="t") as client:
        yield Desk(client, tmp_path / "store")


async def test_an_approval_records_who_gave_it_and_runs_their_arguments(desk, tmp_path):
    route = f"/sessions/s/pending/{(await desk.run('refund all'))['pending'][0]['id']}/approve"
    twice = '{"arguments": {"what": "half"}, "arguments": {"what": "all"}}'
    assert (await desk.http.post(route, content=twice, headers={"Content-Type": "application/json"})).status_code == 422
    assert (await desk.http.post(route, data={"arguments": "half"})).status_code == 422
    assert (await desk.http.post(route, json={"arguments": {"what": "half"}, "by": "maria"})).status_code == 202
    await desk.settled("s")
    assert (tmp_path / "effects").read_text() == "refund half\n"
    assert [decision.by for decision in await desk.recorded(events.Decided)] == ["maria"]


async def test_a_question_shows_its_schema_and_takes_only_a_fitting_answer(desk):
    [asked] = (await desk.run("ask How many?"))["pending"]
    assert (asked["kind"], asked["message"], asked["schema"]) == ("question", "How many?", {"type": "integer"})
    route = f"/sessions/s/pending/{asked['id']}/answer"
    assert "does not fit" in (await desk.http.post(route, json={"value": "many"})).json()["detail"]
    assert (await desk.http.post(route, json={})).status_code == 422
    await desk.http.post(route, json={"value": 3})
    assert (await desk.settled("s"))["output"] == "Heard: answered 3"


async def test_a_signal_is_queued_once_for_each_key(desk):
    assert (await desk.run("listen paid"))["wake_at"]
    for _ in range(2):
        sent = await desk.http.post("/sessions/s/signals/paid", json={"value": 7}, headers={"Idempotency-Key": "k"})
        assert sent.status_code == 202
    assert (await desk.settled("s"))["output"] == "Heard: signalled 7"
    assert len(await desk.recorded(events.Signalled)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_", "value"),
    [
        ({"json": {"error": "just data", "value": 1}}, {"error": "just data", "value": 1}),
        ({"content": b"\xef\xbb\xbf[1]\r\n", "headers": {"Content-Type": "application/cloudevents+json"}}, [1]),
        ({"data": {"status": "ok", "tag": ["a", "b"]}}, {"status": "ok", "tag": ["a", "b"]}),
        ({"content": "grün", "headers": {"Origin": "https://ci.example"}}, "grün"),
        ({}, None),
    ],
)
async def test_a_callback_takes_a_webhooks_body_and_no_other_credential(desk, request_, value):
    route = await desk.callback()
    assert [(await desk.stranger.post(route, **request_)).status_code for _ in range(2)] == [202, 202]
    assert json.loads((await desk.settled("s"))["output"].removeprefix("Heard: ")) == {"got": value}
    assert (await desk.stranger.post(route, json="another")).status_code == 409


async def test_a_bad_body_does_not_spend_a_callback(desk):
    route, as_json = await desk.callback(), {"Content-Type": "application/json"}
    for body, headers, status in [
        (b"{", as_json, 400), (b"[" * 100_000, as_json, 400), (b"\xff", {}, 400), (b"NaN", as_json, 409),
        (b"x" * (2**20 + 1), {}, 413),
    ]:  # fmt: skip
        assert (await desk.stranger.post(route, content=body, headers=headers)).status_code == status
    assert (await desk.stranger.post(route, params={"error": "The build broke."})).status_code == 202
    assert "The build broke." in (await desk.settled("s"))["output"]


async def test_a_resolution_may_start_a_follow_up(desk):
    await desk.run("ship 1")
    await desk.http.post("/sessions/s/cancel", json={"by": "ann"})
    [unknown] = (await desk.settled("s"))["unknown"]
    route = f"/sessions/s/pending/{unknown['id']}/resolve"
    assert (await desk.http.post(route, json={"happened": False, "output": "Sent."})).status_code == 422
    await desk.http.post(route, json={"happened": True, "follow_up": True, "by": "maria"})
    after = await desk.settled("s")
    assert (after["state"], after["unknown"]) == ("completed", [])
    assert (await desk.recorded(events.TurnStopping))[0].by == "ann"
    assert (await desk.recorded(events.Resolved))[0].person == "maria"


async def test_a_context_is_recorded_and_changes_only_on_request(desk):
    assert (await desk.run("plan ?", context={"plan": "pro"}))["output"] == 'Heard: {"plan":"pro"}'
    assert (await desk.http.post("/sessions/s/messages", json={"text": "hi", "context": {}})).status_code == 409
    assert (await desk.http.put("/sessions/s/context")).status_code == 409
    await desk.http.put("/sessions/s/context", json={"context": {"plan": "free"}})
    assert (await desk.run("plan ?"))["output"] == 'Heard: {"plan":"free"}'


async def test_a_message_names_the_agent_of_a_new_session(desk):
    assert (await desk.run("hi", "first"))["agent"] == "desk"
    assert (await desk.run("hi", "second", agent="other"))["output"] == "From the other."
    for id, name, words in [("first", "other", "belongs to"), ("third", "nobody", "It has desk, other")]:
        assert words in (await desk.http.post(f"/sessions/{id}/messages", json={"text": "hi", "agent": name})).text
    [schedule] = (await desk.http.get("/schedules")).json()["schedules"]
    assert (schedule["agent"], schedule["next"][4:]) == ("other", "-01-01T00:00:00Z")


async def test_a_deleted_session_shows_as_such_and_takes_nothing(desk):
    await desk.run("refund private")
    assert (await desk.http.options("/sessions/s")).headers["allow"] == "GET, DELETE"
    assert (await desk.http.delete("/sessions/s")).status_code == 409
    assert (await desk.http.delete("/sessions/s?force=true&force=false")).status_code == 422
    assert [(await desk.http.delete("/sessions/s?force=true")).status_code for _ in range(2)] == [200, 200]
    assert (await desk.settled("s"))["state"] == "deleted"
    for path in ("/sessions/s", "/sessions/s/events", "/pending", "/chat/s", "/chat/s/stream"):
        assert "private" not in (await desk.http.get(path)).raise_for_status().text
    assert (await desk.http.post("/sessions/s/messages", json={"text": "hi"})).json()["error"] == "SessionEnded"


async def test_a_session_of_a_newer_format_shows_as_too_new(desk):
    await desk.run("hello")
    journal = desk.store / "s.jsonl"
    (desk.store / "newer.jsonl").write_text(journal.read_text().replace('"format":3', '"format":99', 1))
    assert (await desk.settled("newer"))["state"] == "too_new"
    assert (await desk.http.get("/pending")).json()["sessions"] == []


async def test_a_waiting_turn_shows_its_reply(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP", str(tmp_path))
    talker = Agent(agent.model, tools=agent.tools, talk_while_waiting=True)
    async with serving(tmp_path, talker, token="t") as client:
        desk = Desk(client, tmp_path)
        assert (await desk.run("refund 1"))["reply"] is None
        waiting = await desk.run("any news?")
        assert (waiting["reply"], waiting["output"], len(waiting["pending"])) == ("Heard: any news?", None, 1)
