"""A person has the finished steps of a partly done call undone. Every test is judged by a ledger of effects."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest

from outlast import Agent, Happened, NotHappened, NotPending, OutcomeUnknown, Session, ToolError, UsageError
from outlast.toolsets.tool import Toolset
from tests.server.chat.desk import serving
from tests.support.agents import Crash, call, until
from tests.support.command import Outlast
from tests.support.depot import SHIP, Depot
from tests.support.partly_done import STEPS, partly_done


def bare(session):
    return Session(session.id, store=session.store)


@pytest.mark.parametrize("nested", [False, True])
async def test_steps_are_undone_newest_first_and_the_model_is_told(any_store, nested):
    depot, session, id = await partly_done(any_store, "Noted.", nested=nested)
    await bare(session).undo(id, by="ada")
    assert depot.ledger == STEPS and (await session.store.summary("s")).runnable
    assert (await session.resume()).output == "Stopped."
    assert depot.ledger == [*STEPS, "unbill", "unbook"]
    [left] = await session.pending()
    assert "mail(" in left.message and "book(" not in left.message and not left.undoable
    with pytest.raises(UsageError, match="none of the steps that stand has an undo"):
        await session.undo(left.id)
    await session.run("Well?")
    told = (depot.lead if nested else depot.model).seen
    assert "These steps were undone: 'book', 'bill'" in told and "mail({}) ran and was not undone" in told


async def test_a_session_with_its_agent_undoes_at_once_and_leaves_nothing_pending(tmp_path):
    depot, session, id = await partly_done(tmp_path, mail=False)
    await session.undo(id)
    assert (depot.ledger, await session.pending()) == (["book", "bill", "unbill", "unbook"], [])
    assert not (await session.store.summary("s")).runnable


async def test_of_many_people_who_ask_at_once_one_counts(tmp_path):
    depot, session, id = await partly_done(tmp_path)
    asks = [session.undo(id), bare(session).undo(id), bare(session).undo(id)]
    answers = await asyncio.gather(*asks, return_exceptions=True)
    assert sorted(type(each).__name__ for each in answers) == ["NoneType", "NotPending", "NotPending"]
    await session.resume()
    assert depot.ledger == [*STEPS, "unbill", "unbook"]


@pytest.mark.parametrize("then", ["resume", "run"])
@pytest.mark.parametrize("nested", [False, True])
async def test_a_crash_after_any_line_repeats_no_undo(tmp_path, nested, then):
    depot, session, id = await partly_done(tmp_path / "whole", "Noted.", nested=nested)
    path = tmp_path / "whole" / "s.jsonl"
    await session.undo(id)
    lines = path.read_bytes().splitlines(keepends=True)
    asked = next(at for at, line in enumerate(lines) if b"undo_requested" in line)
    for end in range(asked + 1, len(lines) + 1):
        shutil.copytree(tmp_path / "whole", copy := tmp_path / str(end))
        (copy / "s.jsonl").write_bytes(b"".join(lines[:end]))
        started = sum(b'"call_started"' in line for line in lines[asked:end])
        depot.ledger[:] = [*STEPS, "unbill", "unbook"][: 3 + started]  # Each undo that started has had its effect.
        again = session._agent.session("s", store=copy)
        await (again.resume() if then == "resume" else again.run("Well?"))
        for pending in await again.pending():
            if "The undo of" in pending.message:
                await again.resolve(pending.id, Happened())
                await again.resume()
        assert depot.ledger == [*STEPS, "unbill", "unbook"], lines[end - 1]
        assert [(each.tool, each.undoable) for each in await again.pending()] == [("ship", False)]


async def test_an_undo_that_fails_waits_for_a_person_while_turns_go_on(tmp_path):
    depot, session, id = await partly_done(tmp_path, "Hello.", unbill=[OutcomeUnknown()])
    await session.undo(id)
    assert (await session.run("Hello?")).output == "Hello."
    [failed] = await session.pending()
    with pytest.raises(NotPending):
        await session.resolve(id, NotHappened())
    with pytest.raises(UsageError, match="is undoing a partly done call"):
        await session.end()
    await session.approve(failed.id)
    await session.resume()
    assert depot.ledger == [*STEPS, "unbill", "unbill", "unbook"]
    assert len(depot.keys) == 5  # The second try had the key of the first.


async def test_a_follow_up_that_is_asked_for_at_one_undo_comes_after_the_last(tmp_path):
    depot, session, id = await partly_done(tmp_path, "All undone.", mail=False, unbill=[OutcomeUnknown()])
    await session.undo(id)
    [unknown] = await session.pending()
    await session.resolve(unknown.id, Happened(), follow_up=True)
    await session.resume()
    assert depot.ledger == ["book", "bill", "unbill", "unbook"]
    assert (await session.store.summary("s")).runnable
    assert (await session.resume()).output == "All undone."
    assert "These steps were undone: 'book', 'bill'" in depot.model.seen


async def test_an_abandoned_undo_can_be_asked_for_again(tmp_path):
    depot, session, id = await partly_done(tmp_path, unbill=[ToolError("The bank is closed.")])
    await session.undo(id)
    await session.deny((await session.pending())[0].id)
    await session.resume()
    await session.undo((await session.pending())[0].id)
    assert depot.ledger == [*STEPS, "unbill", "unbook", "unbill"]


@pytest.mark.parametrize("approved", [False, True])
async def test_a_held_repeat_does_not_go_on_from_steps_that_are_undone(tmp_path, approved):
    depot, session, id = await partly_done(tmp_path, SHIP, "It was undone.")
    [hold] = (await session.run("Ship it after all.")).pending
    if approved:
        await session.approve(hold.id)
    await bare(session).undo(id if approved else hold.id)
    assert (await session.resume()).output == "It was undone."
    assert depot.ledger == [*STEPS, "unbill", "unbook"]
    assert "This call was not run" in depot.model.results[-1]


async def test_a_repeat_that_is_asked_for_meanwhile_waits_for_the_undo(tmp_path):
    depot, session, id = await partly_done(tmp_path, SHIP, "It was undone.", unbill=[Crash()])
    with pytest.raises(Crash):
        await session.undo(id)
    [interrupted] = (await session.run("Ship it after all.")).pending
    await session.resolve(interrupted.id, Happened())
    assert (await session.resume()).output == "It was undone."
    assert depot.ledger == [*STEPS, "unbill", "unbook"]


async def test_a_call_that_a_repeat_has_taken_over_is_not_undone_until_that_repeat_is_partly_done(tmp_path):
    depot, session, id = await partly_done(tmp_path, SHIP, "Stopped.")
    await session.approve((await session.run("Ship it after all.")).pending[0].id)
    await session.resume()
    with pytest.raises(UsageError, match="another call has taken over its steps"):
        await session.undo(id)
    await session.undo((await session.run("Stop again.")).unknown[0].id)
    assert depot.ledger == [*STEPS, "unbill", "unbook"]


async def test_the_writer_of_a_running_turn_carries_it_out(tmp_path):
    depot, session, id = await partly_done(tmp_path, "Hello.")
    reply, asked, go = depot.model.reply, [], asyncio.Event()

    async def slow(request, on_text):
        asked.append(await asyncio.sleep(0))
        await go.wait()
        return await reply(request, on_text)

    depot.model.reply = slow
    turn = asyncio.create_task(session.run("Hello?"))
    await until(lambda: asked)
    await session.undo(id)
    go.set()
    assert (await turn).output == "Hello."
    assert depot.ledger == [*STEPS, "unbill", "unbook"]


@pytest.mark.parametrize(("outcome", "undos"), [(Happened({"did": "bill"}), ["unbill"]), (NotHappened(), [])])
async def test_a_step_of_unknown_outcome_is_resolved_first(tmp_path, outcome, undos):
    depot = Depot(tmp_path, bill=[OutcomeUnknown()])

    async def body(ctx):
        await ctx.step("book", depot.effect("book", undo=True))
        await ctx.step("bill", depot.effect("bill", undo=True))

    session = depot.deploy(body)
    await session.run("Ship order 7.")
    step, partial = (await session.run("Stop.")).unknown
    with pytest.raises(UsageError, match="Resolve that first"):
        await session.undo(partial.id)
    with pytest.raises(UsageError, match="no partly done call"):
        await session.undo(step.id)
    await session.resolve(step.id, outcome)
    await session.undo(partial.id)
    assert (depot.ledger, await session.pending()) == (["book", "bill", *undos, "unbook"], [])


async def test_a_fork_undoes_nothing_of_its_source(tmp_path):
    depot, session, id = await partly_done(tmp_path, "Hello.", "Hello.", unbill=[OutcomeUnknown()])
    early = await session.fork((await session.checkpoints())[-1], "early")
    with pytest.raises(UsageError, match="only that one can undo it"):
        await early.undo(id)
    await session.undo(id)
    await session.run("Hello?")
    late = await session.fork((await session.checkpoints())[-1], "late")
    await late.resolve(next(each.id for each in await late.pending() if each.tool == "bill"), NotHappened())
    assert (await late.run("Hello?")).output == "Hello."
    assert depot.ledger == [*STEPS, "unbill"] and not any(each.undoable for each in await late.pending())


async def test_a_rewind_does_not_list_what_was_undone(tmp_path):
    _, session, id = await partly_done(tmp_path)
    await session.undo(id)
    await session.rewind((await session.checkpoints())[0])
    [notice] = [event.notice async for event in session.events() if event.type == "rewind"]
    assert "'mail'" in notice and "the step 'book'" not in notice and "the undo" not in notice


async def test_the_command_that_is_advised_records_the_undo(tmp_path):
    depot, session, _ = await partly_done(tmp_path / "store")
    outlast = Outlast(tmp_path, OUTLAST_STORE="store")
    assert "outlast resume s" in outlast.follow(outlast("pending", "s").stdout, "undo").stdout
    await session.resume()
    assert depot.ledger == [*STEPS, "unbill", "unbook"]
    assert "Undo requested" in outlast("show", "s").stdout


async def test_a_servers_runner_carries_out_an_undo_that_is_posted_twice(tmp_path):
    depot, session, id = await partly_done(tmp_path)
    async with serving(tmp_path, [session._agent], token="t") as client:
        http = client("t")
        assert (await http.get("/sessions/s/pending")).json()["pending"][0]["undoable"]
        posts = await asyncio.gather(*(http.post(f"/sessions/s/pending/{id}/undo") for _ in range(2)))
        assert sorted(response.status_code for response in posts) == [202, 409]
        await until(lambda: "unbook" in depot.ledger)
    assert depot.ledger == [*STEPS, "unbill", "unbook"]


async def test_a_step_that_was_undone_no_longer_counts_as_done(tmp_path):
    depot = Depot(tmp_path, SHIP, "Stopped.", [call("book")], "Booked.")
    book = depot.effect("book", undo=True)

    async def body(ctx):
        await ctx.step("book", book)
        await ctx.wait("dock")

    session = depot.deploy(body, book)
    await session.run("Ship order 7.")
    await session.undo((await session.run("Stop.")).unknown[0].id)
    await session.run("Only book it.")
    assert depot.ledger == ["book", "unbook", "book"]


@pytest.mark.parametrize("command", ["undo", "run"])
async def test_a_toolset_that_never_connects_does_not_hang_a_cancelled_caller(tmp_path, command):
    depot, session, id = await partly_done(tmp_path, "Noted.")
    connecting, reachable = asyncio.Event(), asyncio.Event()

    class Remote(Toolset):
        @asynccontextmanager
        async def connect(self):
            connecting.set()
            await reachable.wait()
            yield session._agent.functions

    remote = Agent(depot.model, name="clerk", tools=[Remote()]).session("s", store=tmp_path)
    if command == "run":
        await bare(session).undo(id)
    task = asyncio.create_task(remote.undo(id) if command == "undo" else remote.run("Well?"))
    await connecting.wait()
    task.cancel()
    stopped, _ = await asyncio.wait([task], timeout=10)
    reachable.set()
    assert stopped and depot.ledger == STEPS
    await remote.resume()
    assert depot.ledger == [*STEPS, "unbill", "unbook"]
