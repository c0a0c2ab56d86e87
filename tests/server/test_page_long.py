"""The page reads only the newest part of a long session, and shows what it would show had it read all."""

import asyncio
import gc
import re
import sys
from contextlib import asynccontextmanager
from functools import lru_cache
from html import unescape

import pytest

from outlast import Agent, Limits, ToolCall, tool
from outlast import events as ev
from outlast.journal import FileStore, codec
from outlast.journal.disk import Disk
from outlast.messages import Reply, Text, UserMessage, text_of
from outlast.runtime.sessions import recent, snapshots
from outlast.runtime.sessions.journal import Journal
from outlast.server.page import attention, transcript, window
from outlast.testing import ScriptedModel
from tests.runtime.test_crowds import paying, with_clerks
from tests.runtime.test_snapshots import simulated_journals
from tests.server.chat.desk import serving


class UnsyncedDisk(Disk):
    def sync(self, descriptor):
        pass


class Obedient(ScriptedModel):
    """Given `TOOL N`, it calls that tool N times in one reply."""

    async def reply(self, request, on_text):
        if not isinstance(request.messages[-1], UserMessage):
            return Reply((Text("Done."),))
        name, times = text_of(request.messages[-1].content).split()
        orders = [f"order-{request.replies}-{number}" for number in range(int(times))]
        return Reply(tuple(ToolCall(order, name, {"order": order}) for order in orders), "tool_use")


async def look_up(order: str) -> str:
    return f"{order} has shipped"


@tool(approval=True)
async def refund(order: str) -> str:
    return "refunded"


agent = Agent(Obedient([]), tools=[look_up, refund], limits=Limits(steps=None))


@pytest.fixture
def store(tmp_path, monkeypatch):
    """With limits so small that a few turns make a long session."""
    monkeypatch.setattr(snapshots, "TAIL_BYTES", 0)
    monkeypatch.setattr(snapshots, "_SHARE", 2**30)
    monkeypatch.setattr(transcript, "NEWEST_EVENTS", 10)
    monkeypatch.setattr(window, "ROWS", 5)
    monkeypatch.setattr(codec, "_NEAR_BYTES", 1024)
    monkeypatch.setattr(codec, "_NEAR_EVENTS", 10)
    return FileStore(tmp_path, UnsyncedDisk())


async def run(store, *prompts):
    for prompt in prompts:
        await agent.run(prompt, session="s", store=store)


@asynccontextmanager
async def viewing(store):
    async with serving(store, None, token="t") as client:

        async def view(address):
            return (await client("t").get(f"/view/sessions/{address}")).raise_for_status().json()["view"]

        yield view


@pytest.fixture
def forgetful(monkeypatch):
    """The server keeps nothing that it has read."""
    monkeypatch.setattr(transcript, "lru_cache", lambda size: lru_cache(0))
    monkeypatch.setattr(attention.Attention, "_is_current", lambda *_: False)


async def test_the_first_screen_reads_no_more_lines_as_the_session_grows(store, monkeypatch):
    costs, chunks, decode = [], [], codec.decode
    monkeypatch.setattr(codec, "decode", lambda chunk, *rest: chunks.append(chunk) or decode(chunk, *rest))
    for turns in 15, 35:
        await run(store, *["look_up 1"] * turns, "refund 1")
        async with viewing(store) as view:
            chunks.clear()
            page = await view("s")
            costs.append(b"".join(chunks).count(b"\n"))
        assert "Approve and run" in page
    assert "<dt>Turns</dt><dd>52</dd>" in page and "<dt>Calls</dt><dd>50</dd>" in page
    assert 0 < costs[1] < 1.3 * costs[0]


async def test_links_lead_through_every_row_also_of_one_reply_with_many_calls(store, forgetful):
    await run(store, *["look_up 1"] * 5, "look_up 13", "look_up 1")
    async with viewing(store) as view:
        for address, label in ("s", "Show earlier"), ("s?start=0&count=5", "Show later"):
            while link := re.search(f'href="#/sessions/([^"]*)">{label}', page := await view(address)):
                address = unescape(link[1])
            assert page.count("has shipped") == len(set(re.findall(r"\S+ has shipped", page))) == 19


async def test_a_link_to_an_old_start_lands_on_its_call_among_parallel_ones(store, forgetful, monkeypatch):
    monkeypatch.setattr(window, "ROWS", 2)
    await run(store, *["look_up 1"] * 20, "look_up 3", "look_up 1")
    events = [event async for event in codec.scan(store, "s")]
    starts = [event for event in events if isinstance(event, ev.CallStarted)]
    results = {event.call: text_of(event.content) for event in events if isinstance(event, ev.CallResult)}
    async with viewing(store) as view:
        for start in starts[0], *starts[-5:]:
            target = (await view(f"s?at={start.seq}")).partition(' target">')[2]
            assert re.search(r"order-\S+ has shipped", target)[0] == results[start.call]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_after_a_storm_the_newest_part_looks_as_it_does_in_the_whole(store, forgetful, monkeypatch, seed):
    journals = list(filter(None, simulated_journals([seed], monkeypatch)))
    monkeypatch.setattr(window, "ROWS", 2)

    async def lines(events):
        yield b"".join(map(codec.encode, events))

    async def compare():
        for events in journals:
            await store.create(events[0].id, lines(events))
        async with viewing(store) as view:
            for events in journals:
                for address in events[0].id, f"{events[0].id}?at={len(events) * 9 // 10}":
                    pages = []
                    for newest in sys.maxsize, 3, 20:
                        monkeypatch.setattr(transcript, "NEWEST_EVENTS", newest)
                        pages.append(re.sub("Total time</dt>.*", "", await view(address)))
                    assert pages[0] == pages[1] == pages[2]

    asyncio.run(compare())


async def test_the_cards_keep_no_more_sub_agents_in_memory_than_an_agent_would(store, monkeypatch):
    monkeypatch.setattr(recent, "_MOST_BYTES", 1)
    for id in "crowd-1", "crowd-2", "crowd-3":
        await with_clerks(paying([]), 2).run("Pay all.", session=id, store=store)
    async with serving(store, None, token="t") as client:
        assert (await client("t").get("/view/")).json()["title"] == "(6) Attention"
        gc.collect()
        kept = [each for each in gc.get_objects() if type(each) is Journal and each.id.startswith("crowd-")]
        assert sum(len(each.children) for each in kept) == 2
