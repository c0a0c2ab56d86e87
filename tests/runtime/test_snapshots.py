"""A snapshot and the journal's tail give the whole fold, and a bad snapshot only costs time."""

import asyncio
import logging
import pickle
import re
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from datetime import datetime
from enum import Enum
from pathlib import Path
from random import Random
from typing import get_args

import msgspec
import pytest
from msgspec.structs import replace

import outlast
from outlast import Agent, Attachment, Guard, Limits, Session, ToolCall, tool
from outlast import events as ev
from outlast.core.state.archive import Archive
from outlast.core.state.rewinds import Rewinds
from outlast.core.state.session import State
from outlast.core.state.snapshot import PackedState, pack, unpack
from outlast.errors import RequestConflict
from outlast.journal import FileStore, codec, open_store
from outlast.messages import Call, Text, Usage, UserMessage, text_of
from outlast.runtime.sessions import long_texts, snapshots
from outlast.runtime.sessions.journal import Journal
from outlast.testing import ScriptedModel
from tests.simulation.world import World, simulate
from tests.support.agents import Watched, call, events_of
from tests.support.stores import read_all


def shape(value, seen=None):
    """Everything in a state, as plain data that also shows which of its operations are one object."""
    seen = {} if seen is None else seen
    if isinstance(value, str | int | float | bytes | datetime | Enum | None):
        return value
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
        return type(value), {name: shape(each, seen) for name, each in fields.items() if name != "rewinds"}
    if isinstance(value, Archive):
        return {key: shape(value[key]) for key in value}
    if isinstance(value, Mapping):
        return type(value), [(key, shape(each, seen)) for key, each in value.items()]
    if isinstance(value, list | tuple | deque | set):
        return type(value), [shape(each, seen) for each in (sorted(value) if type(value) is set else value)]
    if id(value) in seen:
        return seen[id(value)][0]
    seen[id(value)] = len(seen), value
    return type(value), {name: shape(getattr(value, name), seen) for name in type(value).__annotations__}


def folded(events, cuts=()):
    state = State(rewinds=Rewinds.to(event.to for event in events if isinstance(event, ev.Rewound)))
    for event in events:
        state.apply(event)
        if event.seq in cuts:
            state = unpack(pack(state))
    return state


def rare_events():
    """The types that the simulator does not write, where each has something to change."""
    content = (Text("Look."), Attachment(b"pixels", "image/png"))
    events = [
        ev.SessionStart(2, "s", "a", "nonce"), ev.Imported(UserMessage(content)), ev.Forked("other"),
        ev.ContextSet({"user": [1, {"same": 2**70}]}), ev.MessageQueued("One.", "one"), ev.InputChecked(5, "Uno."),
        ev.MessageQueued("Two.", "two"), ev.InputRefused("No.", "two", 7), ev.Checkpoint(), ev.TurnStart("Go.", "go"),
        ev.TurnPrepared({"pay": True}, "Be brief."), ev.Billed(Usage(1, 2, dollars=0.5), "m", "cut"),
        ev.Replied((Call("c", "c", "pay", {"n": 1}),)), ev.CallEdited("c", {"n": 2}), ev.CallChecked("c"),
        ev.CallStarted("c", "pay"), ev.Doubted("c", "s", "pay", {"n": 2}, "key", "crash", left_running=True),
        ev.Resolved("c", False, "person"), ev.Repeated("c", "c"), ev.TaskCancelled("c"),
        ev.Proposed("w", "timer", "timer", {}, "c", "nap"), ev.Abandoned("c", "nap", 1.5),
        ev.CallResult("w", "timer", "null"), ev.CallResult("c", "pay", "Not paid."),
        ev.GaveUp(10, "No model."), ev.Notified("n", "hook"), ev.AttachmentsDropped(((2, 1),)),
        ev.ReasoningDropped(), ev.Withheld(10), ev.Signalled("bell", 1, "ring"), ev.TurnEnd("completed"),
        ev.Compacted("Paid.", 1), ev.Rewound(9), ev.FormatRaised(3), ev.Released("c", "c.held"),
        ev.Doubted("p", "s", "ship", {}, "key", "crash", steps=(ev.FinishedStep("b", "step", "book", {}),)),
        ev.UndoRequested("p", "ann"), ev.SessionEnd("ended"),
    ]  # fmt: skip
    return [replace(event, seq=seq) for seq, event in enumerate(events, 1)]


async def guarded_events(folder):
    def refund(order: int) -> int:
        return order

    for order in 1, 2, 1:
        await Guard(folder).call(refund, {"order": order}, scope="s", call_id=f"c{order}")
    events = await events_of(Guard(folder).session("s"))
    claim = next(event for event in events if isinstance(event, ev.Claimed))
    events = [replace(event, shown=0) if event is claim else event for event in events]  # As a host's history shows.
    return [*events, ev.Seen(claim.call, seq=len(events) + 1)]


def simulated_journals(seeds, monkeypatch):
    journals, dispose = [], World.dispose

    def keep_journals(world):
        for path, file in world.disk.files.items():
            if path.endswith(".jsonl"):
                journals.append(codec.decoder.decode_lines(file.data[: file.data.rfind(b"\n") + 1]))
        dispose(world)

    monkeypatch.setattr(World, "dispose", keep_journals)
    for seed in seeds:
        assert not (outcome := simulate(seed)).invariant, outcome
    return journals


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(snapshots, "TAIL_BYTES", 0)
    monkeypatch.setattr(snapshots, "_SHARE", 2**30)


@pytest.mark.slow
def test_snapshots_at_any_events_leave_the_fold_as_it_was(tmp_path, monkeypatch):
    random, types = Random(1), set()
    written = [rare_events(), asyncio.run(guarded_events(tmp_path))]
    for events in written + simulated_journals(range(40), monkeypatch):
        seqs = range(1, len(events) + 1)
        for end in seqs if events in written else [*random.sample(seqs, min(3, len(seqs))), len(events)]:
            cuts = {end - 1, *random.sample(seqs, min(3, len(seqs)))}
            assert shape(folded(events[:end], cuts)) == shape(folded(events[:end]))
        types.update(map(type, events))
    # `Retained` is only in tombstones, which have no snapshot.
    assert set(get_args(ev.Stored)) - types == {ev.Retained}, "Add each of these types to `rare_events`."


@pytest.mark.slow
def test_every_snapshot_that_a_writer_saves_in_a_storm_is_the_fold_of_its_journal(always, monkeypatch):
    save, saved = snapshots.save, []

    async def checking(store, root_id, session_id, snapshot, texts, seq):
        lines = store.disk.files[store.locate(session_id)].data[: snapshot.size]
        whole = folded(codec.decoder.decode_lines(lines))
        state = unpack(snapshot.state)
        places = long_texts.Places(0, others=[(index, text) for index, _, text in texts])
        await long_texts.put_back(store, session_id, state, places, snapshot.size)
        saved.append((session_id == root_id, shape(state) == shape(whole)))
        return await save(store, root_id, session_id, snapshot, texts, seq)

    monkeypatch.setattr(snapshots, "save", checking)
    simulated_journals(range(25), monkeypatch)
    assert set(saved) == {(True, True), (False, True)}


class Counting(FileStore):
    bytes_read = 0

    async def read(self, session_id, offset=0):
        self.bytes_read += len(lines := await super().read(session_id, offset))
        return lines


def talker(turns=200):
    return Agent(Watched(*(f"Reply {number}. " + "x" * 2000 for number in range(turns))))


async def talk(agent, store, turns, id="s"):
    session = agent.session(id, store=store)
    for number in range(turns):
        await session.run(f"Prompt {number}.", f"r{number}")


async def test_a_new_reader_folds_only_the_tail_and_still_knows_every_request(any_store, monkeypatch):
    await talk(agent := talker(), any_store, 70)
    applied, apply = [], State.apply
    monkeypatch.setattr(State, "apply", lambda state, event: (applied.append(event), apply(state, event)))
    session = agent.session("s", store=any_store)
    assert (await session.run("Prompt 3.", "r3")).output.startswith("Reply 3.")
    assert len(applied) < 200 and not any(event.seq == 1 for event in applied)
    with pytest.raises(RequestConflict):
        await session.run("Another.", "r3")
    await session.run("One more.")
    assert len(agent.models[0].requests[-1]) == 141 and len(agent.models[0].requests) == 71


async def test_a_sub_agent_and_a_guards_scope_open_from_snapshots(tmp_path, always):
    def refund() -> str:
        return "refunded"

    helper = Agent(ScriptedModel(["Helped."]), name="helper")
    agent = Agent(ScriptedModel([[call("helper", message="Help.")], "Done."]), subagents=[helper])
    await agent.run("Go.", session="s", store=(store := FileStore(tmp_path)))
    await (guard := Guard(store)).call(refund, {}, scope="t", call_id="c")
    [child], scope = await events_of(Session("s", store=store), "child_prepared"), guard.session("t").id
    for root_id, id in ("s", child.agent_id), (scope, scope):
        _, state, _ = await snapshots.load(store, root_id, id)
        assert shape(state) == shape(folded(await events_of(Session(id, store=store))))


async def test_a_snapshot_that_is_stale_damaged_or_anothers_changes_nothing(tmp_path, always):
    store, other, random = FileStore(tmp_path / "a"), FileStore(tmp_path / "b"), Random(2)
    await talk(agent := talker(), store, 2)
    early, short = await store.load_snapshot("s", "s"), await read_all(store)
    await talk(agent, other, 2)
    await agent.run("More.", session="s", store=store)
    good = await store.load_snapshot("s", "s")

    async def check(snapshot):
        await store.save_snapshot("s", "s", snapshot)
        await (journal := Journal(store, "s")).refresh()
        assert shape(journal.state) == shape(folded(await events_of(Session("s", store=store))))

    cut = [good[: random.randrange(len(good))] for _ in range(5)]
    for snapshot in early, await other.load_snapshot("s", "s"), b"", b"x" + good[1:].replace(b"More", b"Less"), *cut:
        await check(snapshot)
    Path(store.locate("s")).write_bytes(short)  # As after restoring a backup.
    await check(good)
    await agent.run("Else.", session="s", store=store)
    await check(good)


async def test_a_large_historys_snapshot_has_no_copy_of_its_long_texts(any_store, always):
    random = Random(4)

    def fetch(length: int) -> str:
        return f'"é"\n{random.randbytes(length // 2).hex()}'

    fetches = [[call("fetch", length=n), call("fetch", length=2000)] for n in (10, 2500, 3500, *range(2001, 2018))]
    agent = Agent(
        ScriptedModel([*fetches, "Done."]), tools=[tool(fetch, read_only=True)], limits=Limits(result_chars=3000)
    )
    await agent.run("Fetch. " * 50, session="s", store=(store := open_store(any_store)))
    session = Session("s", store=store)
    await session.withhold((await events_of(session, "call_result"))[5].seq)
    _, state, _ = await snapshots.load(store, "s", "s")
    assert shape(state) == shape(folded(await events_of(session)))
    assert len(await store.load_snapshot("s", "s")) < len(await read_all(store)) / 4


async def test_a_store_that_cannot_save_a_snapshot_fails_no_turn(tmp_path, always, caplog):
    (tmp_path / ".data").write_text("A file, where the folder should be.")
    with caplog.at_level(logging.WARNING):
        await talk(talker(), tmp_path, 2)
    assert "No snapshot of session s was saved" in caplog.text


@pytest.mark.parametrize("name", ["this.s", "os.system", "core.datetime", "core.text.digest", "agent.Agent"])
def test_a_name_that_is_no_class_of_the_fold_is_neither_imported_nor_called(name):
    before = set(sys.modules)
    with pytest.raises(ValueError):
        unpack(PackedState(msgspec.json.encode({"start": {"type": name}}), [], []))
    assert set(sys.modules) == before
    with pytest.raises(ValueError):
        unpack(PackedState(pickle.dumps(State()), [], []))


@pytest.mark.slow
def test_any_change_to_the_folds_code_makes_a_new_version(tmp_path):
    shutil.copytree(Path(outlast.__file__).parent, tmp_path / "outlast")
    script = "from outlast.runtime.sessions import snapshots; print(snapshots._VERSION.hex())"
    versions = []
    for name in None, "core/calls/gate.py", "events.py":
        if name:
            with (tmp_path / "outlast" / name).open("a") as file:
                file.write("CHANGED = True\n")
        versions.append(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip())
    assert versions[0] == snapshots._VERSION.hex() and len(set(versions)) == 3


async def test_a_rewind_past_the_snapshot_works_and_is_then_covered_by_the_next(tmp_path, always):
    await talk(agent := talker(), store := FileStore(tmp_path), 5)
    watching = Journal(store, "s")
    await watching.refresh()
    session = agent.session("s", store=store)
    await session.rewind((await session.checkpoints())[1])
    await watching.refresh()
    assert len(watching.state.history.messages) == 2
    assert shape((await snapshots.load(store, "s", "s"))[1]) == shape(watching.state)


async def test_a_page_of_a_cut_result_reads_that_result_and_not_the_journal(tmp_path):
    @tool
    def fetch() -> str:
        return "x" * 100_000 + "the end"

    def read_first(request):
        id = re.search(r"id=(\d+)", text_of(request.messages[30].content))[1]
        store.bytes_read = 0
        return [ToolCall("c", "read_result", {"id": int(id), "offset": 100_000})]

    model, store = Watched(*[[call("fetch")]] * 30, "Fetched.", read_first, "Read."), Counting(tmp_path)
    agent = Agent(model, tools=[fetch], limits=Limits(result_chars=100))
    for prompt in "Fetch.", "Read on.":
        await agent.run(prompt, session="s", store=store)
    assert model.results[-1] == "the end" and store.bytes_read < 200_000


@pytest.mark.slow
async def test_any_event_is_found_by_its_number(any_store):
    events = [ev.SessionStart(1, "s", "a", "n"), *(ev.MessageQueued("x" * (n**3 % 997)) for n in range(3000))]
    events = [replace(event, seq=seq) for seq, event in enumerate(events, 1)]

    async def lines():
        yield b"".join(map(codec.encode, events))

    store = open_store(any_store)
    await store.create("s", lines())
    await (journal := Journal(store, "s")).refresh()
    for seq in 1, 2, 3001, *Random(3).sample(range(1, 3002), 10):
        assert await journal.event(seq) == events[seq - 1]
        assert await anext(Session("s", store=store).events(after=seq - 1)) == events[seq - 1]
    assert [await journal.event(seq) for seq in (-1, 0, 3002)] == [None] * 3
    assert [event async for event in Session("s", store=store).events(after=3001)] == []
