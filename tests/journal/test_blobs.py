"""Attachments are kept beside the journal, and whoever reads one still gets its bytes."""

import hashlib
from pathlib import Path

import pytest

from outlast import Agent, Attachment, Session
from outlast.admin.salvage.command import salvage
from outlast.errors import JournalDamaged, JournalWriteError, RequestConflict, StoreError
from outlast.journal import FileStore, attachments, codec, open_store
from outlast.runtime.sessions import snapshots
from outlast.testing import ScriptedModel
from tests.support.agents import Watched, call, events_of
from tests.support.stores import read_all


def picture(number):
    return Attachment(b"picture %d " % number * 100, "image/png", f"{number}.png")


def name_of(attachment):
    return hashlib.sha256(attachment.data).hexdigest()


def sent(model):
    return [each for message in model.requests[-1] for each in attachments.within(message)]


@pytest.fixture(params=[0, 2**30], ids=["snapshots", "no snapshots"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(snapshots, "TAIL_BYTES", request.param)


async def test_models_listeners_and_readers_get_the_bytes_that_the_journal_only_names(any_store, either_way):
    def draw() -> Attachment:
        return picture(2)

    model, heard = Watched([call("draw")], "Drawn.", "Yes.", "Yes."), []
    agent = Agent(model, tools=[draw], on_event=heard.append)
    await agent.run(["Look.", picture(1)], session="s", request_id="r", store=any_store)
    await Session("s", store=any_store).send([picture(3)])
    await agent.session("s", store=any_store).resume()
    await agent.run("Again?", session="s", store=any_store)

    all_three, store = [picture(1), picture(2), picture(3)], open_store(any_store)
    events = await events_of(Session("s", store=store))
    assert sent(model) == [each for event in events for each in attachments.within(event)] == all_three
    assert [each for event in heard for each in attachments.within(event)][:2] == all_three[:2]
    assert await store.blob_names("s") == sorted(map(name_of, all_three))
    lines = await read_all(store)
    assert b"cGljdHVy" not in lines and b'"blob"' in lines
    [reference, *_] = [
        a async for event in codec.scan(store, "s", attachments=False) for a in attachments.within(event)
    ]
    assert reference.size == picture(1).size and await attachments.fetch(store, "s", reference) == picture(1).data

    assert (await agent.run(["Look.", picture(1)], session="s", request_id="r", store=store)).output == "Drawn."
    with pytest.raises(RequestConflict):
        await agent.run(["Look.", Attachment(b"other", "image/png", "1.png")], session="s", request_id="r", store=store)


async def test_a_sub_agents_attachments_belong_to_the_root(tmp_path):
    def draw() -> Attachment:
        return picture(1)

    artist = Agent(ScriptedModel([[call("draw")], "Drawn."]), name="artist", tools=[draw])
    agent = Agent(ScriptedModel([[call("artist", message="Draw.")], "Done."]), subagents=[artist])
    await agent.run("Go.", session="s", store=tmp_path)
    [child] = await events_of(Session("s", store=tmp_path), "child_prepared")
    [result] = await events_of(Session(child.agent_id, store=tmp_path), "call_result")
    assert attachments.within(result) == [picture(1)]
    assert await FileStore(tmp_path).blob_names("s") == [name_of(picture(1))]


async def test_opening_reads_only_the_live_attachments_and_a_rewind_brings_back_the_others(tmp_path, either_way):
    class Counting(FileStore):
        fetched = 0

        async def get_blob(self, root_id, name):
            self.fetched += 1
            return await super().get_blob(root_id, name)

    model = Watched(*["Seen."] * 20)
    agent = Agent(model)
    for number in range(12):
        await agent.run([picture(number)], session="s", store=tmp_path)
    await Session("s", store=tmp_path).compact(summarize=False)
    await agent.run("And?", session="s", store=(store := Counting(tmp_path)))
    assert store.fetched == len(sent(model)) < 6

    session = agent.session("s", store=tmp_path)
    await session.rewind((await session.checkpoints())[2])
    await session.run("And?")
    assert sent(model) == [picture(0), picture(1)]


async def test_no_line_names_a_blob_that_was_not_stored(tmp_path):
    class Full(FileStore):
        async def put_blob(self, root_id, blob):
            raise StoreError("No space left on device.")

    with pytest.raises(JournalWriteError, match="No space"):
        await Agent(ScriptedModel(["Seen."])).run([picture(1)], session="s", store=Full(tmp_path))
    assert b"attachment" not in await read_all(FileStore(tmp_path))


async def test_attachments_that_a_release_wrote_inline_stay_so(tmp_path, either_way, monkeypatch):
    model, store = Watched("Seen.", "Yes.", "Yes."), FileStore(tmp_path)
    with monkeypatch.context() as inline:
        inline.setattr(attachments, "set_apart", lambda event, blobs: event)
        await Agent(model).run([picture(1)], session="s", store=store)
    assert not await store.blob_names("s")
    for prompt in [picture(2)], "Both?":
        await Agent(model).run(prompt, session="s", store=store)
    assert sent(model) == [picture(1), picture(2)] and await store.blob_names("s") == [name_of(picture(2))]


async def test_a_fork_owns_the_attachments_before_its_checkpoint(any_store):
    model, store = Watched("Seen.", "Seen."), open_store(any_store)
    session = Agent(model).session("s", store=store)
    for number in 1, 2:
        await session.run([picture(number)])
    fork = await session.fork((await session.checkpoints())[1], "fork")
    await session.delete()
    await fork.run("And?")
    assert sent(model) == [picture(1)] and await store.blob_names("fork") == [name_of(picture(1))]


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"other")], ids=["missing", "damaged"])
async def test_a_lost_attachment_is_reported_and_salvage_goes_on_without_it(tmp_path, harm):
    model = Watched("Seen.", "Yes.")
    await Agent(model).run([picture(1), picture(2)], session="s", store=tmp_path)
    harm(tmp_path / ".data" / "s" / name_of(picture(1)))
    with pytest.raises(JournalDamaged, match="outlast salvage"):
        await Agent(model).run("And?", session="s", store=tmp_path)
    await salvage(FileStore(tmp_path), "s", "new")
    await Agent(model).run("And?", session="new", store=tmp_path)
    assert sent(model) == [picture(2)] and "An attachment was lost" in model.seen
