"""What the API and the page's views say about calls that the ledger holds, and to whom."""

import asyncio
import re

from markupsafe import Markup

from outlast import Agent, Cap, OutcomeUnknown, ToolCall, ToolContext, tool
from outlast.testing import ScriptedModel
from tests.ledger.shop import Shop
from tests.server.chat.desk import serving


async def shown(client, view):
    response = (await client("maria").get(f"/view/{view}")).raise_for_status()
    return Markup(response.json()["view"]).striptags()


async def test_only_an_operator_gets_the_call_that_holds_a_repeat(tmp_path):
    shop = Shop(tmp_path, identity=["order"])
    await shop.ask("bobs-chat", created_by="bob", note="private note")
    await shop.held("anns-mail", created_by="ann")
    lists = "/pending", "/sessions/anns-mail", "/sessions/anns-mail/pending"
    secrets = "bobs-chat", "private note", "secret receipt"
    async with serving(tmp_path, None) as client:
        for path in lists:
            text = (await client("maria").get(path)).text
            assert all(secret in text for secret in secrets), path
            assert '"earlier":null' in (await client("ann").get(path)).text
        for name in "ann", "maria":
            for path in "/sessions/anns-mail/events?follow=false", "/chat/anns-mail":
                text = (await client(name).get(path)).raise_for_status().text
                assert "refund" in text and not any(secret in text for secret in secrets), (name, path)


async def test_a_chat_offers_no_approval_for_a_sub_agents_repeat_since_it_takes_none(tmp_path):
    refund = tool(lambda order: "Refunded.", name="refund", identity=["order"])
    model = ScriptedModel([ToolCall("1", "refund", {"order": 7}), "Done."])
    clerk = Agent(model, name="clerk", description="Refunds.", tools=[refund])
    await clerk.run("Go.", store=tmp_path)
    root = Agent(ScriptedModel([ToolCall("1", "clerk", {"message": "Go."})]), subagents=[clerk])
    [held] = (await root.run("Go.", session="s", store=tmp_path)).pending
    async with serving(tmp_path, None) as client:
        chat = (await client("maria").get("/chat/s")).raise_for_status().text
    assert held.kind == "repeat" and "tool-clerk" in chat and "approval-requested" not in chat


async def test_a_repeats_card_follows_the_earlier_call_and_forgets_a_deleted_one(tmp_path):
    shop = Shop(tmp_path, identity=["order"])
    await shop.doubt("chat", note="private note")
    await shop.held("mail")
    async with serving(tmp_path, None) as client:
        page = await shown(client, "sessions/mail")
        assert "The earlier call may have taken effect" in page and "private note" in page
        assert "refund is held: it may repeat a call of unknown outcome" in page
        await shop.session("chat").delete(force=True)
        assert "private note" not in await shown(client, "sessions/mail")
    assert shop.paid == ["7"]


async def test_the_timeline_says_that_a_call_with_a_notice_did_not_run(tmp_path):
    shop = Shop(tmp_path)
    await shop.ask("twice", {"order": "7"}, {"order": "7"})
    async with serving(tmp_path, None) as client:
        page = await shown(client, "sessions/twice")
    assert page.count("refund was not run: it repeats an earlier call") == page.count("Result") == len(shop.paid) == 1


async def test_the_timeline_tells_a_release_from_an_approval(tmp_path):
    shop = Shop(tmp_path, identity=["order"])
    await shop.ask("chat")
    await shop.session("mail").approve((await shop.held("mail")).id, by="ann")
    async with serving(tmp_path, None) as client:
        page = await shown(client, "sessions/mail")
    assert re.search("held: it may repeat a call that has been done .*Released by ann, although it may repeat", page)


async def test_the_timeline_says_that_a_call_waits_its_turn(tmp_path):
    shop = Shop(tmp_path, caps=[Cap(1, per=3600, wait=True)])
    await shop.ask("first")
    await shop.ask("second", order="8")
    async with serving(tmp_path, None) as client:
        assert "refund waits its turn under a cap" in await shown(client, "sessions/second")


async def test_a_card_counts_approvals_that_no_process_has_taken_up(tmp_path):
    shop = Shop(tmp_path, approval=3)
    pending = await shop.held("big")
    async with serving(tmp_path, None, token="maria") as client:
        assert "Nobody has approved yet" in await shown(client, "")
        for name, names, button in ("ann", "ann", "Approve, as 2 of 3"), ("bob", "ann, bob", "Approve and run"):
            await client("maria").post(f"/sessions/big/pending/{pending.id}/approve", json={"by": name})
            page = await shown(client, f"?q={name.upper()}")
            assert f"Approved so far by {names}." in page and button in page


async def test_a_wait_that_nobody_has_ended_is_marked_as_past_its_deadline(tmp_path):
    @tool(resumable=True)
    async def listen(seconds: float, ctx: ToolContext) -> str:
        return await ctx.wait("paid", timeout=seconds)

    for id, seconds in ("later", 3600), ("soon", 0.5):
        agent = Agent(ScriptedModel([ToolCall("c", "listen", {"seconds": seconds})]), tools=[listen])
        assert (await agent.run("Go", session=id, store=tmp_path)).status == "waiting"
    await asyncio.sleep(0.5)
    async with serving(tmp_path, None) as client:
        assert "Signal paid is awaited past its deadline" in await shown(client, "sessions/soon")
        assert "Signal paid is awaited open" in await shown(client, "sessions/later")


async def test_null_resolves_a_step_that_may_return_none(tmp_path):
    @tool(if_interrupted="ask")
    def book() -> dict | None:
        raise OutcomeUnknown("No answer.")

    @tool(resumable=True)
    async def trip(ctx: ToolContext) -> str:
        got.append(await ctx.step("book", book))
        return "Booked."

    got, agent = [], Agent(ScriptedModel([ToolCall("c", "trip", {}), "Done."]), tools=[trip])
    [pending] = (await agent.run("Go", session="s", store=tmp_path)).pending
    async with serving(tmp_path, None) as client:
        path = f"/sessions/s/pending/{pending.id}/resolve"
        assert (await client("maria").post(path, json={"happened": True})).status_code == 409
        assert (await client("maria").post(path, json={"happened": True, "output": None})).status_code == 202
    await agent.session("s", store=tmp_path).resume()
    assert got == [None]


async def listed(client, view):
    """The sessions that a view's rows link to, and the address of its next page."""
    html = (await client("maria").get(f"/view/{view}")).raise_for_status().json()["view"]
    following = re.search(r'href="#/([^"]+)" data-key="next"', html)
    return re.findall(r'href="#/sessions/([\w-]+)', html), following and Markup(following[1]).unescape()


async def test_effects_are_found_by_order_customer_and_approver_and_filtered(tmp_path):
    shop = Shop(tmp_path, approval=lambda arguments: arguments["order"] == "big")
    await shop.ask("paid", context={"customer": "Zoë <b>"}, order="ORD-4711")
    await shop.doubt("lost", order="47110")
    await shop.session("asked").approve((await shop.held("asked", order="big")).id, by="Ann Lee")
    await shop.session("asked").resume()
    await shop.held("open", order="big")
    wanted = {
        "": ["asked", "lost", "paid"], "q=4711": ["paid"], "q=ZOË+ord": ["paid"], "q=lee": ["asked"],
        "state=unknown": ["lost"], "tool=settle": [], "tool=refund&state=done": ["asked", "paid"],
        "until=2001-01-01T00:00:00Z": [], "since=2001-01-01T00:00:00Z&q=4711": ["paid"],
    }  # fmt: skip
    async with serving(tmp_path, None) as client:
        assert {query: (await listed(client, f"effects?{query}"))[0] for query in wanted} == wanted
        assert "Zoë <b>" in await shown(client, "effects?q=4711")
        page = await shown(client, "effects?q=big")
        assert re.search("Approved by ?Ann Lee", page) and "1 card with these words" in page
        assert "each with a letter or a digit" in await shown(client, "effects?q=-")
        assert (await listed(client, "sessions?q=zoë"))[0] == ["paid"]
        assert (await listed(client, "sessions?q=BIG"))[0] == ["open", "asked"]
        assert (await listed(client, "sessions?q=BIG&state=waiting"))[0] == ["open"]
        assert (await listed(client, "sessions?q=BIG&agent=other"))[0] == []


async def test_a_session_with_no_effect_is_found_by_its_present_context(any_store):
    agent = Agent(ScriptedModel(["Hello."]))
    for id, customer in ("a", "Zoë Lee"), ("b", "Ann Lee"), ("c", "Zoë"), ("d", "Zoë"):
        await agent.session(id, store=any_store, context={"customer": customer}).run("Hi")
    await agent.session("c", store=any_store).set_context({"customer": "Bo"})
    wanted = {"ZOË": ["d", "a"], "lee+zoë": ["a"], "bo": ["c"], "zo": []}
    async with serving(any_store, None) as client:
        assert {words: (await listed(client, f"sessions?q={words}"))[0] for words in wanted} == wanted
        await agent.session("d", store=any_store).delete()
        assert (await listed(client, "sessions?q=zoë&state=deleted"))[0] == []


async def test_sessions_found_by_id_and_by_effect_are_paged_as_one_list(tmp_path):
    shop, ids = Shop(tmp_path), [f"lamp-{number}" if number % 3 else f"chat-{number}" for number in range(54)]
    for id in ids:
        await shop.ask(id, order="lamp")
    async with serving(tmp_path, None) as client:
        for view in "sessions?q=lamp", "effects?q=lamp":
            first, following = await listed(client, view)
            assert (first, await listed(client, following)) == (ids[:3:-1], (ids[3::-1], None))
        assert "completed 54" in await shown(client, "sessions?q=lamp")
