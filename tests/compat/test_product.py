"""The release refuses a session with a context, an edited approval or a hook's answer, and changes nothing."""

import pytest

from outlast import Agent, Hooks, Refuse, Replace, Session, tool
from outlast.events import Decided
from outlast.journal import open_store
from outlast.runtime.sessions import inbox
from tests.compat.versions import Refused
from tests.support.agents import Crash, Watched, call


def assert_refused(old):
    with pytest.raises(Refused) as refusal:
        old("resume")
    assert refusal.value.kinds & {"JournalDamaged", "StoreError"} and old.effects() == {}


@pytest.mark.parametrize("in_inbox", [False, True])
async def test_an_edit_of_an_approval_that_the_release_asked_for(old, store, in_inbox):
    [pending] = old("run", "<big a>")["pending"]
    edit = {"order": "a", "cents": 5}
    if in_inbox:
        await inbox.post(open_store(store), "s", Decided(pending["id"], True, arguments=edit))
    else:
        await Session("s", store=store).approve(pending["id"], arguments=edit)
    assert_refused(old)
    paid = []
    big = tool(lambda order, cents=500: paid.append(cents), name="big", approval=True)
    await Agent(Watched("", "Done."), tools=[big]).session("s", store=store).resume()
    assert paid == [5]


async def test_a_context(old, store):
    await Agent(Watched()).session("s", store=store, context={"user": "ann"}).send("<pay a>")
    assert_refused(old)


@pytest.mark.parametrize("answer", [Replace("<pay b>"), Refuse("no")])
async def test_an_input_hooks_answer_about_a_stored_message(old, store, answer):
    old("send", "<pay a>")
    session = Agent(Watched("Done."), hooks=Hooks(input=lambda ctx, text: answer)).session("s", store=store)
    await session.resume()
    assert_refused(old)


async def test_a_call_hooks_answer(old, store):
    @tool(if_interrupted="retry")
    def again(order: str):
        raise Crash

    hooks = Hooks(call=lambda ctx, asked: Replace({"order": "b"}))
    with pytest.raises(Crash):
        await Agent(Watched([call("again", order="a")]), tools=[again], hooks=hooks).run("Go", session="s", store=store)
    assert_refused(old)
