"""A long chat is read in parts, which add up to the whole."""

import pytest

from outlast import events as ev
from outlast.core.state.turn_index import TurnIndex
from outlast.journal import FileStore, codec
from outlast.server.chat.conversation import Conversation
from outlast.server.runner import ServerRunner
from tests.runtime.test_snapshots import simulated_journals
from tests.server.chat.desk import Desk, agent, serving
from tests.server.chat.test_routes import chat, text_in, user
from tests.support.agents import events_of


async def test_the_parts_of_a_rewound_chat_add_up_to_the_whole(tmp_path):
    session = agent.session("s", store=tmp_path)
    for number in range(9):
        await session.send(f"message {number}")
        await session.resume()
        if number == 5:
            await session.rewind((await session.checkpoints())[4])
    async with serving(tmp_path, token="t") as client:
        client = Desk(client, tmp_path).http
        whole = (await client.get("/chat/s")).json()
        parts = [(await client.get("/chat/s?turns=2")).json()]
        while "before" in parts[0]:
            parts.insert(0, (await client.get(f"/chat/s?turns=2&before={parts[0]['before']}")).json())
        assert [len(part["messages"]) for part in parts] == [2, 4, 4, 4]
        assert {"messages": [message for part in parts for message in part["messages"]]} == whole
        assert (await client.get("/chat/s?turns=2&before=1")).status_code == 409
        replayed = (await client.get("/chat/s/stream")).text
        assert "message 8" in replayed and "message 7" not in replayed


async def test_a_request_to_a_chat_reads_no_turn_before_the_one_that_it_is_about(tmp_path, monkeypatch):
    session, read, decode = agent.session("s", store=tmp_path), [], codec.decode
    for number in range(30):
        await session.run(f"old message {number}.", f"m{number}")
    await session.run("ask how many", "asking")
    monkeypatch.setattr(codec, "decode", lambda chunk, *rest: read.append(chunk) or decode(chunk, *rest))
    monkeypatch.setattr(ServerRunner, "wake", lambda *_: None)  # A run would take the folded journal for a while.
    async with serving(tmp_path, token="t") as client:
        desk = Desk(client, tmp_path)
        assert (await desk.http.get("/sessions/s")).json()["pending"][0]["message"] == "how many"
        started, *_ = await chat(desk, user("ask how many", "asking"), trigger="regenerate-message")
        continued = await chat(desk, {"id": started["messageId"], "role": "assistant", "parts": []})
        assert continued[0]["messageId"] == started["messageId"]
        assert "old message 28." in text_in(await chat(desk, user("old message 28.", "m28")))
    assert b"old message 28." in b"".join(read) and b"old message 9." not in b"".join(read)


async def test_a_server_opens_a_chat_once_for_all_its_messages_and_reloads(tmp_path, monkeypatch):
    opened, load = [], FileStore.load_snapshot
    async with serving(tmp_path, token="t") as client:
        desk = Desk(client, tmp_path)
        await chat(desk, user("first", "m"))
        monkeypatch.setattr(FileStore, "load_snapshot", lambda *given: opened.append(given) or load(*given))
        for number in range(10):
            assert f"message {number}" in text_in(await chat(desk, user(f"message {number}", f"m{number}")))
            assert f"message {number}" in (await desk.http.get("/chat/s?turns=1")).text
    assert len(opened) < 10  # A request that meets a run still opens the chat for itself.


def shown(events):
    conversation = Conversation()
    for event in events:
        conversation.add(event)
    return [vars(message) for message in conversation.shown]


async def test_a_new_message_is_streamed_from_the_newest_turn_on(tmp_path, monkeypatch):
    session, added, add = agent.session("s", store=tmp_path), [], Conversation.add
    for number in range(5):
        await session.run(f"message {number}")
    monkeypatch.setattr(Conversation, "add", lambda self, event: added.append(event.seq) or add(self, event))
    async with serving(tmp_path, token="t") as client:
        assert "hello" in text_in(await chat(Desk(client, tmp_path), user("hello")))
    assert min(added) >= (await session.checkpoints())[4]


async def test_regenerating_a_message_that_a_fork_has_inherited_runs_nothing(tmp_path):
    source = agent.session("source", store=tmp_path)
    for number in range(4):
        await source.run(f"message {number}", f"m{number}")
    fork = await source.fork((await source.checkpoints())[-1], "s")
    async with serving(tmp_path, token="t") as client:
        desk, again = Desk(client, tmp_path), {"trigger": "regenerate-message"}
        assert "message 2" in text_in(await chat(desk, user("message 2", "m2"), **again))
        refused = await desk.http.post("/chat", json={"id": "s", "messages": [user("message 0", "m0")], **again})
    assert refused.status_code == 409 and len(await events_of(fork, "turn_start")) == 3


@pytest.mark.slow
def test_no_cut_changes_a_conversation_that_has_been_through_a_storm(monkeypatch):
    cuts = 0
    for events in simulated_journals(range(120), monkeypatch):
        index = TurnIndex()
        for event in events:
            index.note(event)
        assert index.checkpoints == [event.seq for event in events if isinstance(event, ev.Checkpoint)]
        for start in index.starts[1:]:
            assert shown(events[: start - 1]) + shown(events[start - 1 :]) == shown(events)
            cuts += 1
    assert cuts > 10
