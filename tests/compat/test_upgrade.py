"""What a release stored opens whole, and goes on as it would have under that release. See `write_fixtures.py`."""

import json
import shutil
from datetime import timedelta
from pathlib import Path

import msgspec
import pytest

from outlast import Session, SessionEnded, effects, events
from outlast.journal import SessionQuery, codec, open_store
from outlast.testing import Clock
from tests.compat.shop import Shop
from tests.compat.versions import ROOT, Version
from tests.support.agents import events_of
from tests.support.postgres import skip_the_grace

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = "release-a91251a", "release-fe4edff", "release-0.2.0"
each_release = pytest.mark.parametrize("release", RELEASES)
before_format_3 = pytest.mark.parametrize("release", RELEASES[:2])
since_format_2 = pytest.mark.parametrize("release", RELEASES[1:])


class Restored:
    """A copy of a release's store and ledger. `was` is what that release said of them."""

    def __init__(self, store, folder, was):
        self.store, self.folder, self.was = open_store(store), folder, was
        self.books = Version(ROOT / "src", store, folder)
        (folder / "ledger").write_text("".join(json.dumps(line) + "\n" for line in was["ledger"]))
        for name in was["approved"]:
            (folder / name).touch()

    def shop(self, id="s"):
        return Shop(self.store, self.folder, id)

    async def stored(self, id):
        return b"".join([chunk async for chunk in codec.chunks(self.store, id)])

    async def tree(self, id):
        prepared = await events_of(Session(id, store=self.store), "child_prepared")
        return [id, *dict.fromkeys(event.agent_id for event in prepared)]


@pytest.fixture(params=["files", pytest.param("postgres", marks=pytest.mark.slow)])
def old(request, release, tmp_path):
    if request.param == "files":
        store = str(shutil.copytree(FIXTURES / release / "files", tmp_path / "store"))
    else:
        store = request.getfixturevalue("postgres_url")
        request.getfixturevalue("postgres_cluster").restore(store, (FIXTURES / release / "postgres.sql").read_bytes())
        skip_the_grace(store)
    return Restored(store, tmp_path, json.loads((FIXTURES / release / f"{request.param}.json").read_text()))


def plain(value):
    return msgspec.json.decode(msgspec.json.encode(value))


@each_release
async def test_each_session_opens_whole_with_its_state_pending_ids_and_keys(old):
    now = plain(await old.shop().survey())
    assert now.keys() == old.was["sessions"].keys()
    for id, was in old.was["sessions"].items():
        assert now[id]["state"] == was["state"], id
        for before, after in zip(was["pending"], now[id]["pending"], strict=True):
            assert all(after[field] == before[field] for field in before if field != "message"), (before, after)
        for journal in await old.tree(id):
            assert len(await events_of(Session(journal, store=old.store))) == (await old.stored(journal)).count(b"\n")


@each_release
async def test_each_goes_on_with_the_effects_and_keys_that_the_release_would_have_had(old):
    ids = old.was["unfinished"]
    assert await old.shop().finish_all(ids) == {id: f"done:{id}." for id in ids}
    effects = old.books.effects()
    assert {id: effects[id] for id in ids} == {id: 0 if id.startswith("bad") else 1 for id in ids}
    assert old.books.ledger() == old.was["ledger_once_finished"]
    assert len(await events_of(Session("crashed-mail", store=old.store), "message")) == 1


@before_format_3
async def test_a_writer_marks_an_old_journal_once_before_its_first_event(old):
    before = {id: await old.stored(id) for id in await old.tree("approval-in-clerk")}
    await old.shop("approval-in-clerk").finish()
    marks = []
    for id, lines in before.items():
        now = await old.stored(id)
        assert now.startswith(lines)
        mark, *others = map(json.loads, now[len(lines) :].splitlines())
        assert (mark["type"], mark["format"]) == ("format", events.FORMAT)
        assert others and all(line["type"] != "format" for line in others)
        marks.append(codec.decode_line(json.dumps(mark).encode()).ts)
    assert len(marks) == 2 and marks == sorted(marks)


@before_format_3
async def test_an_edit_of_a_child_marks_its_root_and_leaves_it_at_rest(old):
    root, child = (Session(id, store=old.store) for id in await old.tree("completed"))
    [result] = await events_of(child, "call_result")
    await child.withhold(result.seq)
    assert (await events_of(root, "format"))[-1].format == events.FORMAT
    assert (await old.store.summary("completed")).state == "completed"


@each_release
async def test_a_finished_request_returns_its_result_and_writes_nothing(old):
    before, was = await old.stored("completed"), old.was["completed"]
    now = plain(await old.shop("completed").run("<clerk pay completed>"))
    assert all(now[field] == was[field] for field in ("status", "output", "session_id"))
    assert now["usage"].items() >= was["usage"].items()
    with pytest.raises(SessionEnded):
        await old.shop("ended").run("<pay more>")
    assert (await old.stored("completed"), old.books.ledger()) == (before, old.was["ledger"])


@since_format_2
async def test_a_sleeper_wakes_on_time_and_repeats_no_step(old):
    wake_at = (await old.store.summary("sleeping")).wake_at
    with Clock(wake_at - timedelta(hours=1)) as clock:
        assert (await old.shop("sleeping").resume()).wake_at == wake_at
        assert old.books.ledger() == old.was["ledger"]
        clock.advance(3600)
        assert (await old.shop("sleeping").resume()).output == "done:sleeping."
    assert (old.books.effects()["sleeping-deposit"], old.books.effects()["sleeping"]) == (1, 1)


@since_format_2
async def test_a_deleted_session_stays_deleted(old):
    with pytest.raises(SessionEnded, match="deleted"):
        await old.shop("deleted").run("<clerk pay deleted>")
    assert old.books.ledger() == old.was["ledger"]


@since_format_2
async def test_guarded_calls_take_effect_once(old):
    orders = {"guard-done": "pay", "guard-approval": "big", "guard-before": "pay", "guard-after": "pay"}
    for order, name in orders.items():
        assert await old.shop().finish_guarded(name, order) == f"done:{order}."
        assert old.books.effects()[order] == 1
    asked = [each for session in old.was["sessions"].values() for each in session["pending"]]
    [cut_off] = [each for each in asked if each["arguments"] == {"order": "guard-before"}]
    [paid] = [line for line in old.books.ledger() if line["order"] == "guard-before"]
    assert paid["key"] == cut_off["idempotency_key"]


@each_release
async def test_the_ledger_is_built_from_what_a_release_stored(old):
    found = {(each.session_id, each.seq): each for each in await effects(store=old.store, limit=None)}
    starts = {}
    for root in (
        summary for summary in (await old.store.sessions(SessionQuery())).sessions if summary.state != "moved"
    ):
        for id in await old.tree(root.id):
            own = await events_of(Session(id, store=old.store))
            copied = max((event.seq for event in own if event.type == "fork"), default=0)
            started = (event for event in own[copied:] if isinstance(event, events.CallStarted))
            starts |= {(id, event.seq): event.tool for event in started if event.attempt == 1 and not event.read_only}
    assert starts and {place: found[place].tool for place in starts} == starts
    assert {"done", "unknown"} <= {each.state for each in found.values()}
