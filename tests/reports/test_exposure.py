"""What is shown to a person gives them no power: no piece of a callback's token, and none of the session's objects."""

import asyncio
import re

import pytest

from outlast import Agent, OutcomeUnknown, tool
from outlast.server import api
from outlast.testing import ScriptedModel
from tests.server.chat.desk import serving
from tests.support.agents import Watched, call, until

SECRET = "0123456789abcdef" * 2
TEXT = f"Call s~cb{SECRET} or s%7Ecb{SECRET}, and get ~5%"


class LetterByLetter(ScriptedModel):
    async def reply(self, request, on_text):
        return await super().reply(request, lambda text: [on_text(letter) for letter in text])


async def test_a_token_that_the_model_repeats_is_streamed_in_one_piece(tmp_path):
    session = Agent(LetterByLetter([TEXT])).session("s", store=tmp_path)
    pieces = [event.text async for event in session.stream("Go") if event.type == "text_delta"]
    assert "".join(pieces) == TEXT
    assert [piece for piece in pieces if len(piece) > 2] == [f"~cb{SECRET}", f"%7Ecb{SECRET}"]


async def test_a_token_that_is_cut_short_reaches_no_customer_and_no_receiver(tmp_path):
    def book():
        raise OutcomeUnknown(f"{'x' * 450}s~cb{SECRET} timed out.")

    got = []
    agent = Agent(Watched([call("book")], "Booked?"), tools=[book], on_waiting=got.append)
    [unknown] = (await agent.session("s", store=tmp_path, created_by="ann").run("Go")).unknown
    assert re.search("cb[0-9a-f]{24,31}…", unknown.message)
    async with serving(tmp_path, agent) as client:
        shown = (await client("ann").get("/sessions/s")).text + repr(got)
    assert "s~[masked]" in shown
    assert SECRET[:8] not in shown


async def test_editing_a_pendings_arguments_does_not_free_a_repeat(tmp_path):
    charged = []

    @tool(identity=["card"])
    def charge(card: str):
        charged.append(card)
        raise OutcomeUnknown

    model = Watched([call("charge", card="7")], "Charged?", [call("charge", card="7")], "Done.")
    session = Agent(model, tools=[charge]).session("s", store=tmp_path)
    [unknown] = (await session.run("Go")).unknown
    unknown.arguments["card"] = "****"
    [held] = (await session.run("Again")).pending
    assert (held.arguments, charged) == ({"card": "7"}, ["7"])


@pytest.mark.parametrize("path", ["/sessions/s/events", "/chat/s/stream?until=end"])
async def test_a_stream_ends_when_its_session_is_deleted(tmp_path, monkeypatch, path):
    looks, is_deleted = [], api.is_deleted
    monkeypatch.setattr(api, "KEEP_ALIVE_SECONDS", 0.05)
    monkeypatch.setattr(api, "is_deleted", lambda *arguments: looks.append(1) or is_deleted(*arguments))
    agent = Agent(Watched([call("pay")]), tools=[tool(lambda: "paid", name="pay", approval=True)])
    await agent.session("s", store=tmp_path, created_by="ann").run("Go")
    async with serving(tmp_path, agent) as client, asyncio.timeout(30):
        stream = asyncio.create_task(client("ann").get(path))
        await until(lambda: looks)
        assert (await client("maria").delete("/sessions/s?force=true")).is_success
        assert "Session s was deleted." in (await stream).text
