"""Moving sessions between stores."""

import asyncio
import itertools
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE

import pytest

from outlast import Agent, Attachment, Happened, OutcomeUnknown, Session, ToolContext, complete, tool
from outlast.admin.moving import move
from outlast.core.ids import call_key
from outlast.errors import (
    JournalDamaged,
    SessionBusy,
    SessionEnded,
    SessionExists,
    SessionNotFound,
    StoreError,
    UsageError,
)
from outlast.journal import FileStore, open_store
from outlast.testing import ScriptedModel
from tests.fleet.rig import OUTLAST
from tests.support import forks
from tests.support.agents import Crash, call, events_of, until
from tests.support.postgres import PASSWORD, free_port
from tests.support.stores import holds_text

PICTURE = Attachment(b"pixels", "image/png")
MAIL = b'{"type":"message","item":"i","content":"One more thing.","request_id":"mail"}'


@pytest.fixture(params=["to postgres", "to files", "between folders"])
def stores(request, tmp_path):
    if request.param == "between folders":
        return FileStore(tmp_path / "a"), FileStore(tmp_path / "b")
    pair = FileStore(tmp_path / "a"), open_store(request.getfixturevalue("postgres_url"))
    return pair if request.param == "to postgres" else pair[::-1]


class Shop:
    """A root with a parked child, and a second child that waits for approval."""

    def __init__(self):
        self.keys = []

        @tool(approval=True)
        def refund(ctx: ToolContext) -> str:
            self.keys.append(ctx.idempotency_key)
            return "refunded"

        def follow_up(request):
            return [call("reader", message="Again.", agent_id=request.messages[2].content.split()[1])]

        reader = Agent(ScriptedModel(["Read.", "Read again."]), name="reader")
        payer = Agent(ScriptedModel([[call("refund")], "Paid."]), name="payer", tools=[refund])
        script = [[call("reader", message="Read.")], [call("payer", message="Pay.")], follow_up, "Done."]
        self.agent = Agent(ScriptedModel(script), subagents=[reader, payer])

    async def begin(self, store, id="s"):
        [pending] = (await self.agent.run("Go.", session=id, store=store)).pending
        [start] = await events_of(self.agent.session(pending.session_id, store=store), "session_start")
        return pending, call_key(start.nonce, pending.id.partition(".")[0])

    async def finish(self, store, pending, id="s"):
        session = self.agent.session(id, store=store)
        await session.approve(pending.id)
        assert (await session.resume()).output == "Done."
        assert (await events_of(session, "call_result"))[-1].content.endswith("Read again.")
        return session


async def test_a_waiting_tree_goes_on_at_the_other_end_with_its_keys_and_mail(stores):
    (source, destination), shop = stores, Shop()
    pending, key = await shop.begin(source)
    await source.post("s", MAIL)
    assert (await move("s", source, destination)).journals == 3

    old = shop.agent.session("s", store=source)
    for act in (old.resume, lambda: old.approve(pending.id), lambda: old.send("Hello?")):
        with pytest.raises(SessionEnded, match="was moved to") as refusal:
            await act()
        assert destination.locate("s") in str(refusal.value) and PASSWORD not in str(refusal.value)
    assert [(await store.summary("s")).state for store in stores] == ["moved", "waiting"]
    session = await shop.finish(destination, pending)
    assert shop.keys == [key]
    assert len(await events_of(session, "message")) == 1


async def test_a_session_comes_back_and_a_stale_command_revives_nothing(stores):
    (home, away), shop = stores, Shop()
    pending, key = await shop.begin(home)
    kept = shop.agent.session("s", store=home)
    await move("s", home, away)
    assert await kept.pending() == []
    await move("s", away, home)
    assert await kept.pending() == [pending]

    await move("s", home, away)
    await shop.finish(away, pending)
    await move("s", away, home)
    assert (await kept.resume()).output == "Done." and shop.keys == [key]
    assert (await move("s", away, home)).events == 0


async def test_a_session_that_has_moved_on_is_not_made_twice(tmp_path):
    a, b, c = (FileStore(tmp_path / name) for name in "abc")
    await Shop().begin(a)
    await move("s", a, b)
    with pytest.raises(SessionEnded, match="was moved to"):
        await move("s", a, c)
    await move("s", b, c)
    await move("s", a, b)
    assert [(await store.summary("s")).state for store in (a, b, c)] == ["moved", "moved", "waiting"]


class Dying:
    """A store, or a part of one, whose process dies when `fuse` says so: before a write, or just after it."""

    def __init__(self, inner, fuse):
        self._inner, self._fuse = inner, fuse

    def __getattr__(self, name):
        async def write(*arguments):
            self._fuse()
            result = await method(*arguments)
            if name in ("acquire", "open"):
                return Dying(result, self._fuse)
            self._fuse()
            return result

        method = getattr(self._inner, name)
        return write if name in ("acquire", "open", "append", "create", "post", "clear_mail") else method


@pytest.mark.slow
@pytest.mark.parametrize("returning", [False, True])
async def test_a_move_that_dies_at_any_write_leaves_one_runner_at_most_and_can_be_finished(stores, returning):
    source, destination = stores
    for last in itertools.count():
        shop, id, steps = Shop(), f"s{last}", itertools.count()
        pending, key = await shop.begin(destination if returning else source, id)
        if returning:
            await move(id, destination, source)
        await source.post(id, MAIL)

        def fuse(steps=steps, last=last):
            if next(steps) >= last:
                raise StoreError("dead")

        try:
            await move(id, Dying(source, fuse), Dying(destination, fuse))
            break
        except StoreError:
            summaries = [await store.summary(id) for store in stores]
            assert sum(summary is not None and summary.state != "moved" for summary in summaries) <= 1
        await move(id, source, destination)
        session = await shop.finish(destination, pending, id)
        assert shop.keys == [key] and len(await events_of(session, "message")) == 1
    assert last > 10


class Late:
    """The store of a sender who has looked at the session, and whose mail arrives only once `go` is set."""

    def __init__(self, store):
        self._store, self.go, self.waiting = store, asyncio.Event(), 0
        for name in {name for name in dir(store) if not name.startswith("_")} - {"post"}:
            setattr(self, name, getattr(store, name))

    async def post(self, *arguments):
        self.waiting += 1
        await self.go.wait()
        return await self._store.post(*arguments)


async def test_an_approval_that_came_too_late_stays_void_when_the_session_returns(stores):
    (home, away), shop = stores, Shop()
    pending, _ = await shop.begin(home)
    approving = asyncio.create_task(Session("s", store=(late := Late(home))).approve(pending.id))
    await until(lambda: late.waiting)
    await move("s", home, away)
    late.go.set()
    with pytest.raises(SessionEnded, match="was moved to"):
        await approving
    await move("s", home, away)
    await move("s", away, home)
    assert (await shop.agent.session("s", store=home).resume()).pending == [pending] and not shop.keys


async def test_a_tombstone_is_carried_over_and_is_never_overwritten(stores):
    (source, destination), shop = stores, Shop()
    await shop.begin(source)
    await Session("s", store=source).delete(force=True)
    assert [(await move("s", source, destination)).journals for _ in range(2)] == [1, 0]
    assert [(await store.summary("s")).state for store in stores] == ["deleted"] * 2

    await shop.begin(source, "t")
    await move("t", source, destination)
    await Session("t", store=destination).delete(force=True)
    with pytest.raises(SessionExists):
        await move("t", source, destination)


class Desk:
    """A session with a finished request, and an open turn that waits for every kind of answer at once."""

    def __init__(self):
        self.refunds, self.tokens = [], []

        def refund() -> str:
            self.refunds.append(1)
            return "refunded"

        @tool(approval=True)
        def pay() -> str:
            return "paid"

        @tool(if_interrupted="ask")
        def mail(to: str) -> str:
            raise OutcomeUnknown("No reply.")

        @tool(resumable=True)
        async def ask(ctx: ToolContext) -> str:
            return await ctx.ask("colour", "Which colour?")

        @tool(resumable=True)
        async def ship(ctx: ToolContext) -> str:
            pickup = await ctx.callback("pickup")
            self.tokens.append(pickup.token)
            return await pickup.wait()

        def waits(request):  # Each desk mails another address, or one's unknown outcome would hold the next one's call.
            return [call("pay", "pay"), call("mail", "mail", to=self.id), call("ask", "ask"), call("ship", "ship")]

        self.agent = Agent(ScriptedModel([[call("refund")], "Done.", waits]), tools=[refund, pay, mail, ask, ship])

    async def begin(self, store, id):
        self.id = id
        await self.agent.run(["Refund.", PICTURE], session=id, request_id="first", store=store)
        result = await self.agent.run("Do it all.", session=id, store=store)
        self.pending = {each.kind: each.id for each in result.pending}

    def verbs(self, store):
        """Each under the type of the event that it leaves."""
        session = Session(self.id, store=store)
        return {
            "message": lambda: session.send("Any news?", "second"),
            "signal": lambda: session.signal("bell", 1, "third"),
            "decision": lambda: session.approve(self.pending["approval"]),
            "resolution": lambda: session.resolve(self.pending["unknown_outcome"], Happened("sent")),
            "answer": lambda: session.answer(self.pending["question"], "red"),
            "callback": lambda: complete(self.tokens[-1], "collected", store=store),
            "turn_stopping": session.cancel,
        }


ANSWERS = ["message", "signal", "decision", "resolution", "answer", "callback"]
PAUSED_COPY = """
import itertools, sys
from outlast.cli import main
from outlast.journal import FileStore, files, linefile
from outlast.journal.postgres import PostgresStore, writer

last, points = int(sys.argv.pop(1)), itertools.count()

def pausing(method):
    async def write(*arguments):
        result = await method(*arguments)
        if next(points) == last:
            print("paused", flush=True)
            sys.stdin.read()
        return result
    return write

for kind in FileStore, files._FileWriter, linefile.LineFile, PostgresStore, writer.PostgresWriter, writer.PostgresLog:
    for name in {"create", "post", "put_blob", "append", "clear_mail", "acquire"} & vars(kind).keys():
        setattr(kind, name, pausing(getattr(kind, name)))
main()
"""


@contextmanager
def paused_copy(id, source, destination, point):
    """The real command, stopped after its nth write and killed when the block ends. Gives False if it finished."""
    command = [sys.executable, "-c", PAUSED_COPY, str(point), "copy", id, "--store", source, "--to", destination]
    with forks.Popen(command, stdin=PIPE, stdout=PIPE, preload=["outlast.journal.postgres"]) as process:
        try:
            yield process.stdout.readline() == b"paused\n"
        finally:
            process.kill()


async def accepted(verb):
    try:
        assert await verb() is not False
    except SessionEnded:
        return False
    return True


async def recorded(id, store):
    events = await events_of(Session(id, store=store))
    return Counter("callback" if getattr(event, "value", None) == "collected" else event.type for event in events)


@pytest.mark.slow
@pytest.mark.parametrize("names", [ANSWERS, ["turn_stopping"]], ids=["answers", "cancel"])
@pytest.mark.parametrize("route", ["between folders", "to postgres"])
async def test_mail_that_races_a_killed_copy_counts_exactly_if_its_sender_was_told_so(tmp_path, request, route, names):
    source = str(tmp_path / "a")
    destination = request.getfixturevalue("postgres_url") if route == "to postgres" else str(tmp_path / "b")
    outcomes = set()
    for point in itertools.count():
        await (desk := Desk()).begin(source, id := f"s{point}")
        verbs = desk.verbs(late := Late(open_store(source)))
        sending = asyncio.gather(*(accepted(verbs[name]) for name in names))
        await until(lambda late=late: late.waiting == len(names))
        with paused_copy(id, source, destination, point) as paused:
            if point % 2:  # The copy is alive when the mail arrives, or else already dead.
                late.go.set()
                await asyncio.wait([sending], timeout=0.5)
        late.go.set()
        told = await sending
        await move(id, open_store(source), open_store(destination))
        found = await recorded(id, destination)
        assert [found[name] for name in names] == told, point
        outcomes.update(told)
        if not paused:
            break
    assert point >= 8 and outcomes == {True, False}


@pytest.mark.slow
async def test_a_sender_who_tries_both_ends_of_a_killed_copy_repeats_nothing_and_loses_nothing(tmp_path):
    source, destination = str(tmp_path / "a"), str(tmp_path / "b")
    for point in itertools.count():
        await (desk := Desk()).begin(source, id := f"s{point}")
        with paused_copy(id, source, destination, point) as paused:
            pass
        ends = [source, destination] if (await open_store(source).summary(id)).state == "moved" else [source]
        told = []
        for name in [*ANSWERS, "turn_stopping"]:
            told.append(sum([await accepted(desk.verbs(store)[name]) for store in ends]))
        if destination not in ends:
            with pytest.raises((SessionNotFound, SessionEnded)):
                await desk.agent.session(id, store=destination).resume()
        for store in ends:
            session = desk.agent.session(id, store=store)
            with suppress(SessionEnded):
                assert (await session.run(["Refund.", PICTURE], "first")).output == "Done."
            with suppress(SessionEnded):
                await session.send("Any news?", "second")
            with pytest.raises(UsageError, match="not deleted"):
                await session.delete()
        await move(id, open_store(source), open_store(destination))
        found = await recorded(id, destination)
        assert [found[name] for name in [*ANSWERS, "turn_stopping"]] == told and desk.refunds == [1], point
        assert (await events_of(Session(id, store=destination), "turn_start"))[0].prompt[1] == PICTURE
        if not paused:
            break
    assert point > 8


async def test_a_session_deleted_during_a_copy_leaves_nothing_at_the_destination(tmp_path):
    source, destination = FileStore(tmp_path / "a"), FileStore(tmp_path / "b")
    await Shop().begin(source)

    def die_before_closing():
        if len(list(Path(destination.folder).glob("*.jsonl"))) == 3:
            raise StoreError("dead")

    with pytest.raises(StoreError):
        await move("s", Dying(source, die_before_closing), destination)
    with pytest.raises(SessionEnded, match="not yet arrived"):
        await Session("s", store=destination).send("Hello?")
    await Session("s", store=source).delete(force=True)
    await move("s", source, destination)
    assert not holds_text(destination.folder, "Pay.") and not holds_text(source.folder, "Pay.")


async def test_a_crashed_call_stays_in_doubt_and_an_ended_session_stays_ended(stores):
    source, destination = stores
    runs = []

    @tool(if_interrupted="ask")
    async def charge() -> str:
        runs.append(1)
        raise Crash

    agent = Agent(ScriptedModel([[call("charge")]]), tools=[charge])
    with pytest.raises(Crash):
        await agent.run("Go.", session="crashed", store=source)
    await agent.session("ended", store=source).send("Hello.")
    await agent.session("ended", store=source).end()
    for id in ("crashed", "ended"):
        await move(id, source, destination)
    [pending] = (await agent.session("crashed", store=destination).resume()).pending
    assert pending.kind == "unknown_outcome" and runs == [1]
    assert (await destination.summary("ended")).state == "ended"


async def test_a_refused_move_leaves_the_source_as_it_was(stores):
    (source, destination), shop = stores, Shop()
    pending, _ = await shop.begin(source)
    await shop.begin(destination)
    before = await source.read("s")
    for other in (destination, source):
        with pytest.raises(SessionExists, match="in the way"):
            await move("s", source, other)
    with pytest.raises(UsageError, match="sub-agent"):
        await move(pending.session_id, source, destination)
    writer = await source.acquire("s")
    with pytest.raises(SessionBusy):
        await move("s", source, destination)
    await writer.release()
    assert await source.read("s") == before


async def test_a_damaged_parked_child_stops_the_move(tmp_path):
    source = FileStore(tmp_path / "a")
    await Shop().begin(source)
    [parked] = Path(source.folder).glob("reader-*.jsonl")
    parked.write_bytes(parked.read_bytes().replace(b'"seq":3,', b'"seq":?,'))
    with pytest.raises(JournalDamaged, match="line 3"):
        await move("s", source, FileStore(tmp_path / "b"))
    assert (await source.summary("s")).state == "waiting"


async def test_a_copy_that_reads_back_differently_is_reported(tmp_path):
    class Garbling(FileStore):
        async def read(self, session_id, offset=0):
            return (await super().read(session_id, offset)).replace(b"Paid", b"Owed").replace(b"Pay", b"Owe")

    source = FileStore(tmp_path / "a")
    await Shop().begin(source)
    with pytest.raises(StoreError, match="differs"):
        await move("s", source, Garbling(tmp_path / "b"))
    assert (await source.summary("s")).state == "waiting"


async def test_the_command_moves_all_and_reads_a_journal_that_an_editor_saved(tmp_path, postgres_url):
    def copy(*arguments):
        return forks.run([*OUTLAST, "copy", "--store", tmp_path, *arguments], capture_output=True, text=True)

    shop = Shop()
    pending, _ = await shop.begin(tmp_path)
    await shop.begin(tmp_path, "other")
    journal = tmp_path / "s.jsonl"
    journal.write_bytes(b"\xef\xbb\xbf" + journal.read_bytes().replace(b"\n", b"\r\n\r\n"))

    down = copy("s", "--to", f"postgresql://u:{PASSWORD}@127.0.0.1:{free_port()}/db")
    assert down.returncode == 1 and "Connection refused" in down.stderr
    partly = copy("missing", "other", "--to", postgres_url)
    assert partly.returncode == 1 and "no session missing" in partly.stderr and "verified" in partly.stdout
    rest = copy("--all", "--to", postgres_url)
    assert rest.returncode == 0 and "already there" in rest.stdout and "in 3 journals" in rest.stdout
    assert PASSWORD not in down.stderr + rest.stdout + journal.read_text()
    assert [summary.state for summary in await open_store(postgres_url).summaries()] == ["waiting"] * 2
    await shop.finish(postgres_url, pending)
