"""Every route against a stranger, a session's owner, another user and an operator."""

import asyncio
import contextvars
import re
import shutil
from functools import partial
from typing import Annotated

import pytest
from fastapi import Header, Request
from fastapi.routing import iter_route_contexts

from outlast import Agent, Session, ToolCall, UsageError, events, tool
from outlast.server import Caller, create_app
from outlast.testing import ScriptedModel
from tests.server.chat.desk import agent, identify, serving
from tests.support.partly_done import partly_done

CALLERS = STRANGER, OWNER, OTHER, OPERATOR = "", "ann", "bob", "maria"
SECRET = re.compile("cb[0-9a-f]{32}")
# Each verb has a session to itself, so that one server can take the whole matrix.
PROMPTS = {
    "a": "deliver later", "done": "hello", "q": "ask How many?", "tree": "clerk refund 1", "u": "ship 1",
    **{f"v-{verb}": "refund 1" for verb in ("approve", "deny", "cancel", "signal")},
    **{f"v-{verb}": "hello" for verb in ("message", "chat", "context", "delete")},
    "v-answer": "ask How many?", "v-callback": "deliver later",
}  # fmt: skip

ANYONE = (200, 200, 200, 200)
SIGNED_IN = (401, 200, 200, 200)
OWN = (401, 200, 404, 200)
OWN_VERB = (401, 202, 404, 202)
OPERATOR_VERB = (401, 403, 404, 202)
OPERATORS = (401, 403, 403, 200)
HELLO = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "hello"}]}

# Each row: a request about Ann's sessions, its body, and the status that each of CALLERS gets.
MATRIX = {
    "GET /health": ("/health", None, ANYONE),
    "HEAD /health": ("/health", None, ANYONE),
    "POST /callbacks/{token}": ("/callbacks/{v-callback-token}", {"kg": 3}, (202,) * 4),
    "GET /openapi.json": ("/openapi.json", None, SIGNED_IN),
    "GET /sessions": ("/sessions", None, SIGNED_IN),
    "GET /pending": ("/pending", None, SIGNED_IN),
    "GET /effects": ("/effects", None, OPERATORS),
    "GET /schedules": ("/schedules", None, OPERATORS),
    "GET /sessions/{id}": ("/sessions/ann-a", None, OWN),
    "GET /sessions/{id}/events": ("/sessions/ann-a/events?follow=false", None, OWN),
    "GET /sessions/{id}/pending": ("/sessions/ann-a/pending", None, OWN),
    "POST /sessions/{id}/messages": ("/sessions/ann-v-message/messages", {"text": "hi"}, (401, 202, 409, 202)),
    "POST /sessions/{id}/cancel": ("/sessions/ann-v-cancel/cancel", None, OWN_VERB),
    "POST /sessions/{id}/resume": ("/sessions/ann-done/resume", None, OWN_VERB),
    "POST /sessions/{id}/pending/{pending_id}/answer": ("/sessions/{question}/answer", {"value": 1}, OWN_VERB),
    "POST /sessions/{id}/pending/{pending_id}/approve": (
        "/sessions/ann-v-approve/pending/{v-approve}/approve", None, OPERATOR_VERB,
    ),
    "POST /sessions/{id}/pending/{pending_id}/deny": (
        "/sessions/ann-v-deny/pending/{v-deny}/deny", None, OPERATOR_VERB,
    ),
    "POST /sessions/{id}/pending/{pending_id}/resolve": (
        "/sessions/ann-u/pending/{u}/resolve", {"happened": True}, OPERATOR_VERB,
    ),
    "POST /sessions/{id}/pending/{pending_id}/undo": (
        "/sessions/ann-v-undo/pending/{v-undo}/undo", None, OPERATOR_VERB,
    ),
    "POST /sessions/{id}/signals/{name:path}": ("/sessions/ann-v-signal/signals/paid", None, OPERATOR_VERB),
    "PUT /sessions/{id}/context": ("/sessions/ann-v-context/context", None, (401, 200, 404, 403)),
    "DELETE /sessions/{id}": ("/sessions/ann-v-delete", None, (401, 403, 404, 200)),
    "POST /chat": ("/chat", {"id": "ann-v-chat", "messages": [HELLO]}, (401, 200, 409, 200)),
    "GET /chat/{id}": ("/chat/ann-a", None, SIGNED_IN),
    "GET /chat/{id}/stream": ("/chat/ann-a/stream", None, (401, 200, 204, 200)),
}  # fmt: skip
CREATING = ("POST /sessions/{id}/messages", "POST /chat")


def routes(app):
    return {f"{method} {route.path}" for route in iter_route_contexts(app.routes) for method in route.methods}


def is_of_the_page(route):
    return route == "GET /" or route.partition(" ")[2].startswith("/view/")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A store with Ann's sessions, and the values that stand for the braces in the matrix."""
    store, names = tmp_path_factory.mktemp("access") / "store", {}

    async def prepare():
        for name, prompt in PROMPTS.items():
            session = agent.session(f"ann-{name}", store=store, context={"plan": "pro"}, created_by=OWNER)
            for pending in (await session.run(prompt)).pending:
                names.update({name: pending.id, f"{name}-token": pending.arguments.get("notify")})
                names[f"{name}-session"] = pending.session_id
        _, session, names["v-undo"] = await partly_done(store, id="ann-v-undo", created_by=OWNER)
        names["question"] = f"ann-q/pending/{names['q']}"

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOP", str(store.parent))
        asyncio.run(prepare())
    return store, names


@pytest.fixture
def store(prepared, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP", str(tmp_path))
    return shutil.copytree(prepared[0], tmp_path / "store")


def contents(store, about=""):
    """The journals, or only the one that a request names."""
    return {
        path: path.read_bytes() for path in store.glob("*.jsonl") if not about or path.stem in re.split("[/']", about)
    }


async def test_the_matrix(prepared, store):
    async with serving(store) as client:
        assert {route for route in routes(client.app) if not is_of_the_page(route)} == set(MATRIX)
        for route, (pattern, body, statuses) in MATRIX.items():
            for caller in (STRANGER, OTHER, OWNER, OPERATOR):
                second = {"question": f"ann-v-answer/pending/{prepared[1]['v-answer']}"} if caller == OPERATOR else {}
                method, path = route.split()[0], pattern.format(**prepared[1] | second)
                before = contents(store, f"{path}/{body}")
                response = await client(caller).request(method, path, json=body)
                assert response.status_code == statuses[CALLERS.index(caller)], (route, caller, response.text)
                assert response.is_success or contents(store, f"{path}/{body}") == before, (route, caller)
                assert caller == OPERATOR or not SECRET.search(response.text), (route, caller)
                if caller in (STRANGER, OTHER) and route not in (*CREATING, "POST /callbacks/{token}"):
                    absent = await client(caller).request(method, path.replace("ann-", "nil-"), json=body)
                    assert absent.text.replace("nil-", "ann-") == response.text, (route, caller)
                    assert absent.headers == response.headers and "ann-" not in absent.text, (route, caller)


async def test_no_route_ignores_a_field(prepared, store):
    before = contents(store)
    async with serving(store) as client:
        for route, (pattern, body, _) in MATRIX.items():
            send, path = partial(client(OPERATOR).request, route.split()[0]), pattern.format(**prepared[1])
            assert (await send(f"{path}{'&' if '?' in path else '?'}cents=5", json=body)).status_code == 422, route
            if route not in ("HEAD /health", "POST /callbacks/{token}"):  # A callback's whole body is its value.
                assert (await send(path, json={**(body or {}), "cents": 5})).status_code == 422, route
    assert contents(store) == before


async def test_the_page_and_its_views_are_for_operators(store):
    async with serving(store) as client:
        page = [route.split() for route in routes(client.app) if is_of_the_page(route)]
        assert len(page) >= 5
        for method, path in page:
            path = re.sub("{.*?}", "1", path.replace("{id}", "ann-a"))
            statuses = [(await client(caller).request(method, path)).status_code for caller in CALLERS[:3]]
            assert statuses == [401, 403, 403], path
        assert (await client(OPERATOR).get("/")).status_code == 200
        assert (await client(OPERATOR).get("/view/sessions/ann-a")).status_code == 200
        sign_in = await client().get("/", headers={"Accept": "text/html"})
        assert (sign_in.status_code, sign_in.headers["content-type"][:9]) == (401, "text/html")


async def test_only_an_operator_sees_a_callbacks_token(prepared, store):
    of_session = [f"/sessions/ann-a{rest}" for rest in ("", "/pending", "/events?follow=false")]
    async with serving(store) as client:
        for path in ["/pending", *of_session, "/chat/ann-a", "/chat/ann-a/stream"]:
            assert prepared[1]["a-token"] in (await client(OPERATOR).get(path)).text
            assert "ann-a~[masked]" in (await client(OWNER).get(path)).text


async def test_a_child_belongs_to_the_owner_of_its_root(prepared, store):
    async with serving(store) as client:
        for route in ("", "/events?follow=false"):
            path = f"/sessions/{prepared[1]['tree-session']}{route}"
            assert [(await client(caller).get(path)).status_code for caller in CALLERS] == list(OWN)


async def test_lists_are_paged_among_the_callers_own_sessions(store):
    await Session("ann-b", store=store, agent=agent, created_by=OTHER).run("refund 1")
    await agent.run("refund 2", session="ann-c", store=store)
    for journal in store.glob("ann-v-*.jsonl"):
        journal.unlink()
    async with serving(store) as client:
        for path, own in {"/sessions": ["a", "done", "q", "tree", "u"], "/pending": ["a", "q", "tree", "u"]}.items():
            first = (await client(OWNER).get(path, params={"limit": 2})).json()
            rest = (await client(OWNER).get(path, params={"after": first["next"]})).json()
            assert [row["id"] for row in first["sessions"] + rest["sessions"]] == [f"ann-{name}" for name in own]
            others = (await client(OTHER).get(path, params={"limit": 1})).json()
            assert ([row["id"] for row in others["sessions"]], others["next"]) == (["ann-b"], None)
            assert len((await client(OPERATOR).get(path)).json()["sessions"]) == len(own) + 2


async def test_a_made_up_token_tells_nothing_of_its_session(store):
    (store / "torn.jsonl").write_bytes(b"garbage\n")
    async with serving(store) as client:
        guesses = [f"{id}~cb{'0' * 32}" for id in ("ann-a", "ann-done", "torn", "none")] + ["short"]
        answers = {((r := await client().post(f"/callbacks/{guess}")).status_code, r.text) for guess in guesses}
    assert answers == {(409, '{"error":"NotPending","detail":"No callback has this token."}')}


async def test_of_two_who_race_for_an_id_one_gets_it(tmp_path):
    async with serving(tmp_path) as client:
        for id in "abcde":
            sending = [client(name).post(f"/sessions/{id}/messages", json={"text": name}) for name in (OWNER, OTHER)]
            statuses = [response.status_code for response in await asyncio.gather(*sending)]
            assert sorted(statuses) == [202, 409]
            found = [event async for event in Session(id, store=tmp_path).events()]
            winner = (OWNER, OTHER)[statuses.index(202)]
            assert [event.content for event in found if isinstance(event, events.MessageQueued)] == [winner]
            assert found[0].created_by == winner


async def test_the_name_and_the_context_come_only_from_the_caller(prepared, store, monkeypatch):
    async with serving(store) as client:
        ann, maria, approve = client(OWNER), client(OPERATOR), f"/sessions/ann-a/pending/{prepared[1]['a']}/approve"
        claim = {"context": {"plan": "gold"}}
        assert (await ann.post("/sessions/new/messages", json={"text": "hi"} | claim)).status_code == 403
        assert (await ann.post("/chat", json={"id": "new", "messages": [HELLO]} | claim)).status_code == 403
        assert (await ann.put("/sessions/ann-done/context", json=claim)).status_code == 403
        assert (await maria.post(approve, json={"by": "somebody else"})).status_code == 403

        await maria.post(approve)
        [decision] = [e async for e in Session("ann-a", store=store).events() if isinstance(e, events.Decided)]
        assert decision.by == OPERATOR
        asking = {"id": "ann-done", "messages": [{**HELLO, "parts": [{"type": "text", "text": "plan please"}]}]}
        assert '"output":{"plan":"pro"}' in (await maria.post("/chat", json=asking)).text

        monkeypatch.setitem(identify.__globals__["PLANS"], OWNER, "free")
        stale = await ann.post("/sessions/ann-done/messages", json={"text": "hi"})
        assert (stale.status_code, "PUT /sessions/ann-done/context" in stale.text) == (409, True)
        assert (await ann.put("/sessions/ann-done/context")).status_code == 200
        assert (await ann.get("/sessions/ann-done")).json()["context"] == {"plan": "free"}
        assert (await ann.post("/sessions/ann-done/messages", json={"text": "hi"})).status_code == 202


async def test_a_tool_sees_no_context_variable_of_its_approver(tmp_path):
    user, seen = contextvars.ContextVar("user", default=None), asyncio.Queue()

    async def sign_in(request: Request):
        user.set(request.headers["authorization"])
        return identify(request)

    @tool(approval=True)
    async def whoami() -> str:
        """Who?"""
        seen.put_nowait(user.get())
        return "ok"

    asker = Agent(ScriptedModel([ToolCall("1", "whoami", {}), "Done."]), tools=[whoami])
    [pending] = (await asker.run("Who?", session="s", store=tmp_path)).pending
    async with serving(tmp_path, asker, identify=sign_in) as client:
        await client(OPERATOR).post(f"/sessions/s/pending/{pending.id}/approve")
        assert await seen.get() is None


async def by_coroutine(request):
    return Caller(request.query_params["user"])


def by_dependency(user: str, authorization: Annotated[str, Header()] = ""):
    return Caller(user)


@pytest.mark.parametrize("function", [by_coroutine, by_dependency, lambda r: Caller(r.query_params.get("user"))])
async def test_identify_may_be_any_function_and_may_read_the_query(function, store):
    async with serving(store, identify=function) as client:
        assert [(await client().get(f"/sessions/ann-a?user={name}")).status_code for name in (OWNER, OTHER)] == [
            200,
            404,
        ]


async def test_a_faulty_sign_in_admits_nobody(store):
    async with serving(store, identify=lambda request: True) as client:
        with pytest.raises(TypeError, match="Caller or None"):
            await client().get("/sessions")
    for arguments in [("",), (None,), ("ann", [1]), ("ann", None, "false")]:
        with pytest.raises(UsageError):
            Caller(*arguments)
    with pytest.raises(UsageError, match="not both"):
        create_app(agent, store=store, token="t", identify=identify)
