"""Each line of a journal is damaged in turn. Whichever it is, no effect happens twice after the salvage."""

import gzip
import json
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import pytest

from outlast import CallRefused, Guard, Happened, Held, NotHappened, OutcomeUnknown, Session, UsageError, tool
from outlast.admin.salvage.command import salvage
from outlast.runtime.guarded.scopes import session_id
from tests.support.agents import Watched, call
from tests.support.command import Outlast
from tests.support.depot import SHIP, Depot


def damaged_copies(folder):
    """A copy of the store for each line of each journal, with that line unreadable."""
    for journal in sorted(folder.glob("*.jsonl")):
        lines = journal.read_bytes().splitlines(keepends=True)
        for at, line in enumerate(lines):
            copy = shutil.copytree(folder, folder.with_name(f"{journal.stem}-{at}"))
            (copy / journal.name).write_bytes(b"".join([*lines[:at], b"\0\0\0\n", *lines[at + 1 :]]))
            yield copy, line


class Shipping(Depot):
    """Its models ask for the shipment once for each prompt that says "Ship"."""

    def __init__(self, store, nested):
        def asking(calls):
            return Watched(*[lambda request: calls if self._is_asked(request) else "Stopped."] * 30)

        async def body(ctx):
            await ctx.step("book", self.effect("book", undo=True))
            await ctx.step("mail", self.effect("mail"))
            await ctx.wait("packed")
            await ctx.step("bill", self.effect("bill", undo=True))
            await ctx.wait("dock")

        super().__init__(store)
        self.model, self.lead = asking(SHIP), asking([call("clerk", message="Ship it")])
        self.deploy(body, nested=nested)

    async def greeted(self):
        """A session takes signals only once it exists."""
        await self.session.run("Hello.")
        return self

    @staticmethod
    def _is_asked(request):
        said = [each for each in request.messages if not str(getattr(each, "content", "")).startswith("[Outlast]")]
        return str(getattr(said[-1], "content", "")).startswith("Ship")

    def stands(self, name):
        return self.ledger.count(name) - self.ledger.count(f"un{name}")

    async def answer(self, session, pending):
        """As a person who knows what happened to each step, and wants the shipment finished."""
        if pending.kind == "approval":
            return await (session.deny if self.stands(pending.tool) else session.approve)(pending.id)
        done = f"un{pending.tool}" in self.ledger if "The undo of" in pending.message else self.stands(pending.tool)
        await session.resolve(pending.id, Happened({"did": pending.tool}) if done else NotHappened())


async def waiting(depot, session):
    await session.signal("packed")
    await session.run("Ship it.")


async def freed(depot, session):
    await waiting(depot, session)
    await session.resolve((await session.run("Stop.")).unknown[0].id, NotHappened())


async def continued(depot, session):
    await session.run("Ship it.")
    await session.resolve((await session.run("Stop.")).unknown[0].id, NotHappened())
    await session.signal("packed")
    await session.run("Ship it again.")


async def step_resolved_later(depot, session):
    depot.faults["bill"] = [OutcomeUnknown()]
    await waiting(depot, session)
    await depot.answer(session, (await session.run("Stop.")).unknown[0])


async def half_undone(depot, session):
    depot.faults["unbook"] = [OutcomeUnknown()]
    await waiting(depot, session)
    await session.undo((await session.run("Stop.")).unknown[0].id)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("story", "nested", "wish"),
    [
        (waiting, True, "finish"),
        (waiting, False, "undo"),
        (freed, False, "finish"),
        (continued, False, "finish"),
        (step_resolved_later, False, "finish"),
        (half_undone, False, "finish"),
        (half_undone, True, "undo"),
    ],
)
async def test_no_step_and_no_undo_runs_twice(tmp_path, story, nested, wish):
    depot = await Shipping(tmp_path / "store", nested).greeted()
    await story(depot, depot.session)
    before, twice, moved = list(depot.ledger), [], 0
    for copy, line in damaged_copies(tmp_path / "store"):
        depot.ledger[:] = before
        await salvage(Session("s", store=copy).store, "s", "new", depot.session._agent.name)
        session = depot.session._agent.session("new", store=copy)
        for pending in await session.pending():
            if not (wish == "undo" and pending.undoable):
                await depot.answer(session, pending)
        for pending in await session.pending():
            with suppress(UsageError):  # The damage may hide a step.
                await session.undo(pending.id)
        if wish == "finish":
            await session.signal("packed")
            result = await session.run("Ship it now.")
            while result.pending:
                await depot.answer(session, result.pending[0])
                result = await session.resume()
            moved += result.status == "waiting" and depot.stands("bill") == 1
        if not {depot.stands(name) for name in ("book", "mail", "bill")} <= {0, 1}:
            twice.append((json.loads(line), list(depot.ledger)))
        moved += "unbook" in depot.ledger[len(before) :]
    assert not twice
    assert moved > 5 or (wish, story) == ("undo", half_undone)


@pytest.mark.parametrize("nested", [False, True])
async def test_a_finished_call_that_the_history_does_not_show_is_not_repeated(tmp_path, nested):
    depot = await Shipping(tmp_path, nested).greeted()
    await depot.session.signal("packed")
    await depot.session.signal("dock")
    await depot.session.run("Ship it.")
    await depot.session.rewind((await depot.session.checkpoints())[-1])
    await salvage(depot.session.store, "s", "new")
    await depot.session._agent.session("new", store=tmp_path).run("Ship it.")
    assert depot.ledger == ["book", "mail", "bill"]


# A guard's scope


class Till:
    def __init__(self):
        self.paid, self.faults = Counter(), {"b": OutcomeUnknown()}

        @tool
        def pay(order: str) -> str:
            self.paid[order] += 1
            if order in self.faults:
                raise self.faults.pop(order)
            return f"paid {order}"

        self.pay = pay

    async def ask(self, guard, order, **how):
        with suppress(OutcomeUnknown, Held, CallRefused):
            return await guard.call(self.pay, {"order": order}, scope="till", call_id=f"id-{order}", reply=order, **how)


@pytest.mark.parametrize("how", [{}, {"seen": []}], ids=["by call id", "by history"])
async def test_a_repaired_scope_repeats_no_call_and_runs_new_ones(tmp_path, how):
    till, guard = Till(), Guard(tmp_path / "store")
    await till.ask(guard, "a", **how)
    how = {"seen": ["id-a"]} if how else {}
    await till.ask(guard, "b", **how)
    scope, id = guard.session("till"), session_id("till")
    await scope.resolve((await scope.pending())[0].id, Happened("paid b"))
    answered = 0
    for copy, line in damaged_copies(tmp_path / "store"):
        guard = Guard(copy)
        scope = guard.session("till")
        await salvage(scope.store, id)
        for pending in await scope.pending():
            order = pending.arguments.get("order")
            await scope.resolve(pending.id, NotHappened() if pending.tool == "*" else Happened(f"paid {order}"))
        outputs = [await till.ask(guard, order, **how) for order in ("b" if how else "ab")]
        assert (till.paid["a"], till.paid["b"]) == (1, 1), line
        answered += outputs[-1] == "paid b"
    assert answered > 10


@pytest.mark.parametrize("reply", ["first", "second"], ids=["a notice", "the lost result"])
async def test_a_repaired_scope_repeats_no_call_that_has_answered_another(tmp_path, reply):
    till = Till()

    async def ask(guard, call_id, reply):
        with suppress(Held, CallRefused):
            await guard.call(till.pay, {"order": "a"}, scope="till", call_id=call_id, reply=reply, seen=[])

    await ask(guard := Guard(tmp_path / "store"), "1", "first")
    await ask(guard, "2", reply)
    for copy, line in damaged_copies(tmp_path / "store"):
        scope = (guard := Guard(copy)).session("till")
        await salvage(scope.store, scope.id)
        await ask(guard, "3", "third")
        for pending in await scope.pending():
            if pending.kind == "unknown_outcome":
                await scope.resolve(pending.id, NotHappened() if pending.tool == "*" else Happened("paid a"))
        await ask(guard, "3", "third")
        assert till.paid == {"a": 1}, line


async def test_a_seen_call_whose_start_is_lost_is_not_repeated_after_a_rewind(tmp_path):
    till, guard, journal = Till(), Guard(tmp_path), tmp_path / f"{session_id('till')}.jsonl"
    await till.ask(guard, "a", seen=[])
    await guard.call(
        tool(lambda: 0, name="look", read_only=True), {}, scope="till", call_id="2", reply="2", seen=["id-a"]
    )
    journal.write_bytes(journal.read_bytes().replace(b'"call_started"', b'"call_starte\0"', 1))
    scope = (guard := Guard(tmp_path)).session("till")
    await salvage(scope.store, scope.id)
    for pending in await scope.pending():
        await scope.resolve(pending.id, NotHappened())
    with pytest.raises(CallRefused, match="paid a"):
        await guard.call(till.pay, {"order": "a"}, scope="till", call_id="new", reply="new", seen=[])
    assert till.paid == {"a": 1}


async def test_a_scope_is_repaired_after_another_process_was_given_a_result(tmp_path):
    program = """
import outlast
outlast.Guard("store").call_sync(outlast.tool(lambda: "paid", name="pay"), {}, scope="till", call_id="1")
"""
    for _ in range(2):
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert b'"seen"' in (tmp_path / "store" / f"{session_id('till')}.jsonl").read_bytes()
    for copy, line in damaged_copies(tmp_path / "store"):
        report = await salvage(Guard(copy).session("till").store, session_id("till"))
        assert report.losses, line


async def test_a_guard_that_is_running_goes_on_after_its_scope_is_repaired(tmp_path):
    till, guard, outlast = Till(), Guard(tmp_path / "store"), Outlast(tmp_path, OUTLAST_STORE="store")
    await till.ask(guard, "a")
    journal = tmp_path / "store" / f"{session_id('till')}.jsonl"
    assert "is not damaged" in outlast("salvage", journal.stem, code=2).stderr
    journal.write_bytes(damaged := journal.read_bytes().replace(b'"call_result"', b'"call_resul\0"'))
    report, scope = outlast.json("salvage", journal.stem), guard.session("till")
    assert gzip.decompress(await scope.store.get_blob(journal.stem, report["original"])) == damaged
    assert await till.ask(guard, "a") is None
    for pending in await scope.pending():
        await scope.resolve(pending.id, NotHappened() if pending.tool == "*" else Happened("paid a"))
    assert await till.ask(guard, "a") == "paid a"
    assert await till.ask(guard, "d") == "paid d"
    assert till.paid == {"a": 1, "d": 1}
