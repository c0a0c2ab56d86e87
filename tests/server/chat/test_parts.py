"""A long chat is read in parts, which add up to the whole."""

import pytest

from outlast import events as ev
from outlast.core.state.turn_index import TurnIndex
from outlast.server.chat.conversation import Conversation
from tests.runtime.test_snapshots import simulated_journals
from tests.server.chat.desk import Desk, agent, serving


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


def shown(events):
    conversation = Conversation()
    for event in events:
        conversation.add(event)
    return [vars(message) for message in conversation.shown]


@pytest.mark.slow
def test_no_cut_changes_a_conversation_that_has_been_through_a_storm(monkeypatch):
    cuts = 0
    for events in simulated_journals(range(40), monkeypatch):
        index = TurnIndex()
        for event in events:
            index.note(event)
        assert index.checkpoints == [event.seq for event in events if isinstance(event, ev.Checkpoint)]
        for start in index.starts[1:]:
            assert shown(events[: start - 1]) + shown(events[start - 1 :]) == shown(events)
            cuts += 1
    assert cuts > 10
