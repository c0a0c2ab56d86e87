"""Steps and waits across copy, fork, rewind and salvage."""

import json
from typing import get_args

import pytest

from outlast import Agent, Happened, JournalTooNew, NotHappened, OutcomeUnknown, complete
from outlast import events as ev
from outlast.admin.salvage.command import salvage
from outlast.admin.salvage.readable import ReadableEvents
from outlast.admin.salvage.rebuild import Salvage
from outlast.journal import codec, open_store
from outlast.testing import Clock
from tests.support.agents import Watched, call, events_of
from tests.support.command import Outlast
from tests.support.depot import SHIP, Depot


def insist(request):
    """Asks for the shipment until it is told that it is done."""
    return "Done." if "Shipped." in str(request.messages[-2:]) else SHIP


def shipping(store, **options):
    """A session whose call books, bills, waits for the signal `dock`, and then loads."""

    async def body(ctx):
        await ctx.step("book", depot.effect("book", undo=True))
        await ctx.step("bill", depot.effect("bill", identity=["order"]))
        await ctx.wait("dock")
        await ctx.step("load", depot.effect("load"))
        return "Shipped."

    def patient(request):
        started = "goes on in the background" in str(request.messages[-1])
        return "Started." if started and "Shipped." not in str(request.messages[-1]) else insist(request)

    depot = Depot(store, *[patient] * 20)
    return depot, depot.deploy(body, **options)


def sibling(session, id, store=None):
    return session._agent.session(id, store=store or session.store)


async def finish(session, depot):
    """Play a person who checks the ledger, and who frees a resumable call so that it can go on."""
    await session.signal("dock")
    result = await (session.resume() if (await session.store.summary(session.id)).runnable else session.run("Go on"))
    for _ in range(9):
        if not result.pending:
            return result
        asked = result.pending[0]
        if asked.kind == "approval":
            await (session.deny if asked.tool in depot.ledger else session.approve)(asked.id)
            if asked.tool in depot.ledger:
                return None  # The person was asked about a step that had run, and has stopped it.
        elif asked.kind == "repeat":  # The source, or another salvage of it, is in the same store.
            await session.approve(asked.id)
        else:
            await session.resolve(
                asked.id, Happened({"did": asked.tool}) if asked.tool in depot.ledger else NotHappened()
            )
        result = await session.resume()
    raise AssertionError(result)


@pytest.mark.slow
@pytest.mark.parametrize("background", [False, True])
async def test_with_any_line_lost_a_salvaged_call_repeats_no_finished_step(tmp_path, background):
    depot, session = shipping(tmp_path, background=background)
    await session.run("Go")
    lines, finished = (tmp_path / "s.jsonl").read_bytes().splitlines(keepends=True), 0
    first_step = next(at for at, line in enumerate(lines) if b'"proposed"' in line)
    cuts = [(at, at + 1) for at in range(len(lines) + 1)] + [(at, at + 3) for at in range(first_step, first_step + 5)]
    for number, (start, end) in enumerate(cuts):
        (tmp_path / "s.jsonl").write_bytes(b"".join(lines[:start] + lines[end:]))
        depot.ledger[:] = ["book", "bill"]
        report = await salvage(session.store, "s", f"new{number}", "clerk")
        if start < len(lines) and b'"name":"ship"' in lines[start]:  # Nothing can match a repeat with a lost call.
            [notice] = (await events_of(sibling(session, report.session_id), "notice"))[-1:]
            assert "The step bill(" in notice.text and [doubt.tool for doubt in report.doubts] == ["*"]
            continue
        result = await finish(sibling(session, report.session_id), depot)
        assert depot.ledger == ["book", "bill", "load"][: 3 if result else 2], lines[start:end]
        finished += bool(result)
    assert finished > len(lines) / 2


async def test_an_undo_whose_step_is_lost_voids_the_answers_of_a_salvaged_call(tmp_path):
    async def body(ctx):
        await ctx.step("book", depot.effect("book", undo=True))
        await ctx.step("bill", depot.effect("bill"))
        await ctx.wait("dock")
        raise RuntimeError("No truck.")

    depot = Depot(tmp_path)
    session = depot.deploy(body)
    await session.run("Go")
    await session.signal("dock")
    await session.resume()
    lines = (tmp_path / "s.jsonl").read_bytes().splitlines(keepends=True)
    lines.remove(next(line for line in lines if b'"proposed"' in line))
    killed_at = next(at for at, line in enumerate(lines) if b'"type":"doubt"' in line)
    (tmp_path / "s.jsonl").write_bytes(b"".join(lines[:killed_at]))

    report = await salvage(session.store, "s", "new")
    [partial] = [doubt for doubt in report.doubts if doubt.tool == "ship"]
    assert [step.tool for step in partial.steps] == ["bill", "*"]  # The wait is gone, and "*" is the lost step.
    assert "*" in [doubt.tool for doubt in report.doubts]
    assert depot.ledger == ["book", "bill", "unbook"]


async def test_a_salvaged_call_in_a_sub_agent_goes_on_from_its_steps(tmp_path):
    depot, inner = shipping(tmp_path)
    delegate = [call("clerk", message="Ship it")]
    session = Agent(Watched(delegate, delegate, "Done."), subagents=[inner._agent]).session("s", store=tmp_path)
    await session.run("Go")
    await salvage(session.store, "s", "new")
    assert (await finish(sibling(session, "new"), depot)).output == "Done."
    assert depot.ledger == ["book", "bill", "load"]


async def test_a_doubt_keeps_its_fields_and_the_journal_declares_only_the_format_it_needs(tmp_path):
    depot, session = shipping(tmp_path)
    depot.faults["bill"] = [OutcomeUnknown()]
    await session.run("Go")
    await salvage(session.store, "s", "new")
    [old], new = await events_of(session, "doubt"), await events_of(sibling(session, "new"))
    _, step, partial = [event for event in new if event.type == "doubt"]  # The first is the booking, settled.
    assert (step.kind, step.within, step.identity, step.owner, step.key) == ("step", "ship", ("order",), "", old.key)
    assert [(each.name, each.doubt) for each in partial.steps] == [("book", None), ("bill", old.call)]
    assert (new[0].format, new[-1].format) == (3, 3)


async def test_salvage_keeps_the_context_and_the_signals_that_no_wait_has_taken(tmp_path):
    depot = Depot(tmp_path, SHIP, "Done.", SHIP, "Done.", SHIP, "Done.")
    agent = depot.deploy(lambda ctx: ctx.wait("dock"))._agent
    session = agent.session("s", store=tmp_path, context={"user": "ann"})
    await session.run("Go")
    await session.signal("dock", "taken", "1")
    await session.resume()
    await session.signal("dock", "queued")
    await session.store.post("s", codec.encode_mail(ev.Signalled("dock", "unread", item="x")))
    report = await salvage(session.store, "s", "new")
    new = agent.session("new", store=tmp_path)
    await new.signal("dock", "taken", "1")
    await new.run("Again")
    await new.run("Again")
    assert (depot.model.results, await new.context()) == (["taken", "queued", "unread"], {"user": "ann"})
    assert report.left_out["proposed"] == 1 and "signal" not in report.left_out


@pytest.mark.parametrize("where", ["journal", "inbox"])
async def test_what_a_newer_release_wrote_is_not_salvaged(tmp_path, where):
    _, session = shipping(tmp_path)
    await session.run("Go")
    if where == "inbox":
        await session.store.post("s", b'{"type":"mail","format":99,"event":{"type":"new"}}')
    else:
        with open(tmp_path / "s.jsonl", "a") as journal:
            print('{"type":"format","seq":99,"format":99}', file=journal)
    with pytest.raises(JournalTooNew):
        await salvage(session.store, "s", "new")
    assert await session.store.summary("new") is None


async def test_each_event_is_copied_or_counted(tmp_path):
    _, session = shipping(tmp_path)
    await session.run("Go")
    await session.cancel()
    start = ev.SessionStart(1, "new", "clerk", "nonce")
    remains = ReadableEvents("s", (tmp_path / "s.jsonl").read_bytes().splitlines())
    plan = Salvage([remains], start)
    new = [event.type for event in plan.events()]
    for kind in get_args(ev.Stored):
        tag = kind.__struct_config__.tag
        assert new.count(tag) + plan.left_out[tag] >= sum(event.type == tag for event in remains.events), tag
    assert (plan.left_out["proposed"], plan.left_out["reply"]) == (4, 0)


@pytest.mark.parametrize("how", ["fork", "rewind"])
async def test_the_notice_names_the_steps_that_ran_and_a_repeat_goes_on_from_them(any_store, how):
    depot, session = shipping(any_store)
    await session.run("Go")
    [checkpoint] = await session.checkpoints()
    session = await session.fork(checkpoint, "new") if how == "fork" else await session.rewind(checkpoint) or session
    assert (await finish(session, depot)).output == "Done."
    assert depot.ledger == ["book", "bill", "load"]
    assert """the step 'bill', bill({}) returned: {"did":"bill"}""" in depot.model.seen.replace('": "', '":"')


async def test_the_notice_leaves_out_tokens_and_what_was_undone(tmp_path):
    async def body(ctx):
        await ctx.step("bill", depot.effect("bill"), note=(await ctx.callback("paid")).token)
        await ctx.step("book", depot.effect("book", undo=True))
        raise ValueError("no room")

    depot = Depot(tmp_path)
    session = depot.deploy(body)
    await session.run("Go")
    await session.rewind(*await session.checkpoints())
    [rewound] = await events_of(session, "rewind")
    assert "the step 'bill'" in rewound.notice and "~cb" not in rewound.notice
    assert "the step 'book'" not in rewound.notice and "the undo" not in rewound.notice


async def test_a_copy_keeps_its_deadline_its_token_and_its_signals(any_store, tmp_path):
    async def body(ctx):
        pickup = await ctx.callback("pickup")
        await ctx.step("book", depot.effect("book"))
        await ctx.sleep("rest", 60)
        return [await pickup.wait(), await ctx.wait("dock")]

    depot = Depot(tmp_path / "old")
    with Clock() as clock:
        session = depot.deploy(body)
        wake_at = (await session.run("Go")).wake_at
        await session.signal("dock", 2)
        Outlast(tmp_path)("copy", "s", "--store", tmp_path / "old", "--to", any_store)
        [issued] = await events_of(session, "token_issued")
        await complete(issued.token, 1, store=any_store)
        assert (await open_store(any_store).summary("s")).wake_at == wake_at
        clock.advance(60)
        assert (await sibling(session, "s", any_store).resume()).output == "Done."
    assert (json.loads(depot.model.results[0]), depot.ledger) == ([1, 2], ["book"])
