"""Each target takes a scratch folder, and returns a function that checks one input, with some inputs to start from."""

import asyncio
import copy
import json
import random
from codecs import BOM_UTF8
from contextlib import suppress
from unittest.mock import patch

from outlast import Agent, OutcomeUnknown, OutlastError, Session, SessionRecovery, UsageError, complete, tool
from outlast import events as ev
from outlast.admin.salvage.readable import ReadableEvents
from outlast.admin.salvage.rebuild import Salvage
from outlast.core.state.rewinds import Rewinds
from outlast.core.state.session import State
from outlast.history import check, repair
from outlast.history.convert import to_messages
from outlast.journal import codec, recovery
from outlast.testing import ScriptedModel
from tests.history.test_history import FORMATS
from tests.history.test_history_properties import assert_sendable, fields, generated
from tests.support.agents import call
from tests.support.depot import SHIP, Depot

JUNK = [None, "", " ", "a b", "\ud800", 0, 1, 3, -1, 2**70, True, [], {}, [[]], [{}], {"type": []}, "user", "system"]


def edited(records, program):
    """Apply four bytes at a time as an edit, since flipped bytes alone rarely get past a JSON parser."""
    records = copy.deepcopy(records)
    for at in range(0, min(len(program), 24) - 3, 4):
        kind, high, low, other = program[at : at + 4]
        if not (places := list(fields(records))):
            break
        holder, key = places[(high * 256 + low) % len(places)]
        here, there = low % len(records), other % len(records)
        match kind % 6:
            case 0:
                del records[here]
            case 1:
                records.insert(there, records.pop(here))
            case 2:
                records.insert(there, copy.deepcopy(records[here]))
            case 3:
                del holder[key]
            case 4:
                holder[key] = copy.deepcopy(JUNK[other % len(JUNK)])
            case 5:
                alike = [place[name] for place, name in places if name == key]
                holder[key] = copy.deepcopy(alike[other % len(alike)])
    return records


async def _sample(folder):
    @tool(approval=lambda arguments: arguments["order"] == "big")
    def pay(order: str) -> str:
        if order == "lost":
            raise OutcomeUnknown
        return "paid"

    child = Agent(ScriptedModel(["Found."]), name="child")
    first = [call("pay", "1", order="big"), call("pay", "2", order="lost"), call("child", "3", message="Look.")]
    script = ScriptedModel([first, "Done. " * 50, "Again.", [call("pay", order="held")]])
    session = Agent(script, tools=[pay], subagents=[child]).session("s", store=folder)
    await session.approve((await session.run("Pay.", "mail-1")).pending[0].id)
    await session.send("Hurry.")
    await session.resume()
    await session.compact(summarize=False)
    await session.run("More.")
    await session.rewind((await session.checkpoints())[-1])
    await session.run("Last.")
    return (folder / "s.jsonl").read_bytes()


async def _sample_with_steps(folder):
    """Steps, each kind of wait, an undo, a background task, and a call that is left partly done."""

    async def body(ctx):
        pickup = await ctx.callback("pickup")
        await ctx.step("book", depot.effect("book", undo=True), note=pickup.token)
        await ctx.step("bill", depot.effect("bill", verify=True))
        await complete(pickup.token, 2, store=folder)
        await pickup.wait()
        await ctx.sleep("rest", 0)
        await ctx.wait("dock")
        await ctx.ask("go", "Go on?")

    depot = Depot(folder, SHIP, "Started.", bill=[OutcomeUnknown()])
    session = depot.deploy(body, background=True)
    await session.run("Ship.")
    await session.signal("dock", 1, "once")
    await session.resume()
    await session.cancel()
    return (folder / "s.jsonl").read_bytes()


def reader(folder):
    """Any bytes are read or refused with an `OutlastError`, and stay unchanged. Their salvage is a valid journal."""
    loop = asyncio.new_event_loop()
    sample, path = loop.run_until_complete(_sample(folder)), folder / "s.jsonl"
    with_steps = loop.run_until_complete(_sample_with_steps(folder / "steps"))
    records = [[json.loads(line) for line in each.splitlines()] for each in (sample, with_steps)]

    def target(data):
        if data[:1] in (b"e", b"n", b"E", b"N"):
            changed = edited(records[data[:1].isupper()], data[1:])
            if data[:1].lower() == b"n":  # Renumbered, so that the fold itself must find the fault.
                changed = [r | {"seq": n} if isinstance(r, dict) else r for n, r in enumerate(changed, 1)]
            data = "".join(json.dumps(record) + "\n" for record in changed).encode()
        path.write_bytes(data)
        session = Session("s", store=folder)
        loop.run_until_complete(session.store.summary("s"))
        with suppress(OutlastError):
            loop.run_until_complete(session.pending())
        assert path.read_bytes() == data
        try:
            remains = ReadableEvents("s", data.split(b"\n"))
        except OutlastError as error:
            assert "upgrade" in str(error)
            return
        events = Salvage([remains], ev.SessionStart(1, "new", "agent", "nonce")).events()
        state = State(rewinds=Rewinds.to(event.to for event in events if isinstance(event, ev.Rewound)))
        for event in events:
            state.apply(codec.decoder.decode(codec.encode(event)))
        assert_sendable(state.history.messages)

    rng = random.Random(0)
    edits = [bytes([kind]) + rng.randbytes(4 * (1 + n % 3)) for n in range(40) for kind in b"enEN"]
    return target, [sample, with_steps, *edits]


def scanner(folder):
    """The reverse, chunked scan agrees with reading the whole file forwards, at any chunk size."""

    def parsed(line):
        with suppress(ValueError, RecursionError):
            event = json.loads(line.decode("utf-8-sig", "replace"))
            return event if isinstance(event, dict) and isinstance(event.get("type"), str) else None

    def target(data):
        size, data = 1 + data[0] if data else 1, data[1:]
        (folder / "s.jsonl").write_bytes(data)
        with patch.object(recovery, "_CHUNK_BYTES", size):
            stale, plan = SessionRecovery(folder).detect_stale("s"), SessionRecovery(folder).recover("s")
        lines = [line.strip() for line in data.removeprefix(BOM_UTF8).split(b"\n") if line.strip()]
        events = [event for line in lines if (event := parsed(line))]
        bounds = [event for event in events if event["type"] in ("in_flight_start", "in_flight_end", "session_end")]
        marker = bounds[-1] if bounds and bounds[-1]["type"] == "in_flight_start" else None
        assert (stale and stale.event_count) == (marker and len(lines))
        assert (plan is None) == (not events)
        if plan:
            at = max((n for n, event in enumerate(events) if event["type"] == "checkpoint"), default=-1)
            expected = (bool(marker), marker, events[at] if at >= 0 else None, events[at + 1 :])
            # As text, since NaN equals nothing.
            assert repr((plan.stale, plan.in_flight_start, plan.last_checkpoint, plan.pending_events)) == repr(expected)

    types = ["checkpoint", "in_flight_start", "é", "in_flight_end", "in_flight_start", "session_end"]
    lines = [json.dumps({"type": type, "root": "s", "context": "€"}, ensure_ascii=False).encode() for type in types]
    return target, [bytes([n]) + BOM_UTF8 + end.join(lines[:n]) for n in range(1, 7) for end in (b"\n", b"\r\n\n")]


def history(folder):
    """A repair has no error, is stable, changes nothing sound, and leaves its input alone."""
    samples = {format: [generated(format, random.Random(seed)) for seed in range(8)] for format in FORMATS}

    def errors(messages, format):
        return [problem for problem in check(messages, format=format) if problem.severity == "error"]

    def target(data):
        if len(data) < 2:
            return
        format = FORMATS[data[0] % len(FORMATS)]
        try:
            messages = json.loads(data[2:]) if data[1] > 127 else edited(samples[format][data[1] % 8], data[2:])
        except (ValueError, RecursionError):
            return
        before = repr(messages)
        try:
            found = errors(messages, format)
        except UsageError:
            return
        repaired = repair(messages, format=format)
        assert repr(messages) == before
        assert bool(found) == bool(repaired.changes)
        assert found or repr(repaired.messages) == before
        assert errors(repaired.messages, format) == []
        assert repair(repaired.messages, format=format).changes == []
        assert_sendable(to_messages(messages, format))

    rng = random.Random(0)
    texts = [bytes([n, 255]) + json.dumps(samples[format][2]).encode() for n, format in enumerate(FORMATS)]
    return target, [*texts, *(bytes([n % 4, n // 4]) + rng.randbytes(12) for n in range(32))]
