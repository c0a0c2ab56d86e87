import asyncio
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path

import httpx2
import pytest

from outlast import Agent, ModelError, Session, UsageError
from outlast.journal import open_store
from outlast.server import create_app
from outlast.testing import ScriptedModel
from tests.support import forks, shop
from tests.support.served import OUTLAST, ROOT, SERVE, TOKEN, Served, eventually, frames


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("server")) as served:
        yield served


def until(kind, events):
    return list(takewhile(lambda frame: frame["event"] != kind, events))


@pytest.mark.slow
def test_a_killed_server_gives_one_turn_one_effect_and_an_unbroken_stream(tmp_path, any_store):
    with Served(tmp_path, store=any_store) as server:
        assert server.send("s", "hold 7", key="k").status_code == 202
        seen = []
        with server.client.stream("GET", "sessions/s/events") as response, pytest.raises(httpx2.TransportError):
            for frame in frames(response):
                seen.append(frame)
                if frame["event"] == "call_started":
                    eventually(lambda: server.effects)
                    server.process.kill()
        server.kill()
        server.start()
        assert server.send("s", "hold 7", key="k").status_code == 202
        with server.client.stream("GET", "sessions/s/events", headers={"Last-Event-ID": seen[-1]["id"]}) as response:
            seen += until("turn_end", frames(response))
        assert "unknown" in server.settled("s")["output"]
        assert server.send("s", "hold 7", key="k").status_code == 202
        stored, seen = server.events("s"), [frame for frame in seen if "id" in frame]
        assert seen == until("turn_end", stored)
        assert [int(frame["id"]) for frame in seen] == list(range(1, len(seen) + 1))
        assert [frame["event"] for frame in stored].count("turn_start") == 1
        assert server.effects == ["hold 7"]


@pytest.mark.slow
def test_decisions_resume_the_turn_from_any_process(tmp_path, any_store):
    with Served(tmp_path, store=any_store) as server:
        asked = {id: server.run(id, f"refund {id}", "waiting")["pending"][0] for id in "abc"}
        assert (asked["a"]["kind"], asked["a"]["arguments"]) == ("approval", {"what": "a"})
        first = server.get("pending", limit=2)
        assert [row["id"] for row in first["sessions"]] == ["a", "b"]
        assert server.get("pending", after=first["next"])["sessions"] == [{"id": "c", "pending": [asked["c"]]}]

        assert server.client.post(f"sessions/a/pending/{asked['a']['id']}/approve").status_code == 202
        server.client.post(f"sessions/b/pending/{asked['b']['id']}/deny", json={"reason": "too late"})
        forks.run([OUTLAST, "approve", "c", asked["c"]["id"], "--store", any_store], check=True)
        assert server.settled("a")["output"] == "Heard: refunded a"
        assert "too late" in server.settled("b")["output"]
        assert server.settled("c")["usage"]["input_tokens"] == 200
        assert sorted(server.effects) == ["refund a", "refund c"]
        late = server.client.post(f"sessions/a/pending/{asked['a']['id']}/deny")
        assert (late.status_code, late.json()["error"]) == (409, "NotPending")


def test_an_unknown_outcome_is_resolved(server):
    [asked] = server.run("unknown", "ship 1", "waiting")["pending"]
    assert server.get("sessions/unknown/pending") == {"pending": [asked]}
    route = f"sessions/unknown/pending/{asked['id']}"
    assert server.client.post(f"{route}/approve").status_code == 409
    assert server.client.post(f"{route}/resolve", json={"happened": True, "output": {"parcel": 9}}).status_code == 202
    assert '{"parcel":9}' in server.settled("unknown")["output"]
    assert server.effects.count("ship 1") == 1


def test_a_childs_approval_is_decided_on_its_root(server):
    [asked] = server.run("parent", "clerk refund 5", "waiting")["pending"]
    child = asked["session_id"]
    assert server.get(f"sessions/{child}")["parent"] == "parent"
    assert server.send(child, "hello").status_code == 409
    server.client.post(f"sessions/parent/pending/{asked['id']}/approve")
    assert "refunded 5" in server.settled("parent")["output"]


def test_a_message_steers_and_a_cancel_ends_the_turn(tmp_path):
    with Served(tmp_path) as server:
        for id in ("steered", "cancelled"):
            server.send(id, f"hold {id}")
        eventually(lambda: len(server.effects) == 2)
        assert server.client.post("sessions/cancelled/cancel").json() == {"cancelled": True}
        server.settled("cancelled", "cancelled")
        server.send("steered", "and hurry")
        server.release()
        assert server.settled("steered")["output"] == "Heard: and hurry"
        assert [frame["event"] for frame in server.events("steered")].count("turn_start") == 1


def test_racing_retries_store_one_message_and_racing_messages_are_all_answered(server):
    with ThreadPoolExecutor(8) as pool:
        sent = list(pool.map(lambda n: server.send("race", f"m{n // 4}", key=f"k{n // 4}"), range(24)))
    assert {response.status_code for response in sent} == {202}
    server.settled("race")
    events = [frame["data"] for frame in server.events("race")]
    assert sorted(event["content"] for event in events if event["type"] == "message") == [f"m{n}" for n in range(6)]


def test_deltas_have_no_id_and_precede_their_reply(server):
    last = server.run("deltas", "one")["seq"]
    with server.client.stream("GET", f"sessions/deltas/events?after={last - 1}") as response:
        events = frames(response)
        assert next(events)["id"] == str(last)
        server.send("deltas", "two\u2028lines")
        seen = until("turn_end", events)
    assert [frame["event"] for frame in seen[-4:]] == ["turn_start", "text_delta", "text_delta", "reply"]
    assert "".join(frame["data"]["text"] for frame in seen if "id" not in frame) == "Heard: two\u2028lines"


def test_a_stream_ends_with_its_session(server):
    server.run("ended", "hello")
    with server.client.stream("GET", "sessions/ended/events") as response:
        asyncio.run(Session("ended", store=server.store).end())
        assert list(frames(response))[-1]["event"] == "session_end"
    assert server.send("ended", "more").json()["error"] == "SessionEnded"


@pytest.mark.slow
def test_sigterm_ends_streams_and_suspends_and_a_restart_resumes(tmp_path, any_store):
    with Served(tmp_path, "--grace", "60", "--turns", "1", store=any_store) as server:
        server.send("s", "hold 1")
        eventually(lambda: server.effects)
        server.send("queued", "hello")
        with server.client.stream("GET", "sessions/s/events") as response:
            server.process.terminate()
            response.read()  # It ends in order, while the tool still runs.
        session = Session("s", store=any_store)

        async def kinds():
            return [event.type async for event in session.events()]

        eventually(lambda: "suspend" in asyncio.run(kinds()))
        server.release()
        assert server.process.wait(60) == 0
        assert asyncio.run(session.store.summary("s")).state == "suspended"
        server.kill()
        server.start()
        assert server.settled("s")["output"] == "Heard: held 1"
        assert server.settled("queued")["output"] == "Heard: hello"
        assert server.effects == ["hold 1"]


@pytest.mark.slow
def test_a_reader_that_has_stopped_holds_up_neither_turns_nor_the_exit(tmp_path):
    with Served(tmp_path) as server, socket.socket() as stalled:
        server.run("s", "hello")
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", server.client.base_url.port))
        stalled.sendall(f"GET /sessions/s/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode())
        assert stalled.recv(12) == b"HTTP/1.1 200"
        for _ in range(4):
            server.run("s", "pad 4000000")
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_a_full_queue_refuses_new_sessions_and_stores_nothing(tmp_path):
    with Served(tmp_path, "--turns", "2", "--queue", "1") as server:
        with ThreadPoolExecutor(6) as pool:
            sent = dict(zip("abcdef", pool.map(lambda id: server.send(id, f"hold {id}"), "abcdef"), strict=True))
        taken = [id for id, response in sent.items() if response.status_code == 202]
        refused = [response for response in sent.values() if response.status_code == 503]
        assert (len(taken), len(refused), refused[0].headers["retry-after"]) == (3, 3, "1")
        assert [row["id"] for row in server.get("sessions")["sessions"]] == taken
        eventually(lambda: len(server.effects) == 2)
        assert server.send(taken[0], "steering needs no slot").status_code == 202
        assert len(server.effects) == 2
        server.release()
        for id in taken:
            server.settled(id)


@pytest.mark.slow
def test_a_failed_session_pauses_and_another_agents_is_left_alone(tmp_path):
    store = str(tmp_path / "store")
    asyncio.run(Agent(ScriptedModel([]), name="other").session("foreign", store=store).send("hello"))
    foreign = Path(store, "foreign.jsonl").read_bytes()
    with Served(tmp_path) as server:
        assert "the provider refused" in server.run("s", "fail fatal", "failed")["detail"]
        for id in "abc":  # Each is found by a later sweep, which passes the other two by.
            asyncio.run(shop.agent.session(id, store=store).send("hello"))
            server.settled(id)
        assert server.effects == ["fail fatal"]
        assert server.send("foreign", "hello").status_code == 409
        assert server.client.post("sessions/foreign/resume").status_code == 409
        assert Path(store, "foreign.jsonl").read_bytes() == foreign

        server.run("t", "fail transient", "failed")
        server.release()
        server.settled("t")
        assert server.get("sessions/s")["state"] == "failed"
        assert server.client.post("sessions/s/resume").status_code == 202
        server.settled("s")


@pytest.mark.slow
def test_mail_from_another_process_ends_a_pause_and_its_failure_does_not(tmp_path, any_store):
    with Served(tmp_path, store=any_store) as server:
        server.run("s", "fail fatal", "failed")
        eventually(lambda: "next try in 600 s" in server.log)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ModelError):
            patch.setenv("SHOP", str(tmp_path))
            asyncio.run(shop.agent.session("s", store=any_store).resume())
        for id in "tu":  # Each is found by a later sweep.
            asyncio.run(shop.agent.session(id, store=any_store).send("hello"))
            server.settled(id)
        assert server.effects == ["fail fatal"] * 2
        forks.run([OUTLAST, "send", "s", "never mind", "--store", any_store], check=True)
        assert server.settled("s")["output"] == "Heard: never mind"


JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    ("id", "request_", "status", "words"),
    [
        ("bad", {"content": b"{", "headers": JSON}, 422, "not JSON"),
        ("bad", {"content": b"\xff\xfe{", "headers": JSON}, 400, "body"),
        ("bad", {"content": b"[" * 100_000, "headers": JSON}, 400, "body"),
        ("bad", {"data": {"text": "hi"}}, 422, "application/json"),
        ("bad", {"json": {}}, 422, "text: Field required"),
        ("bad", {"json": {"text": 5}}, 422, "string"),
        ("bad", {"json": {"text": " \n"}}, 422, "empty"),
        ("bad", {"json": {"text": "hi"}, "headers": {"Idempotency-Key": "k" * 256}}, 422, "255"),
        ("bad", {"json": {"text": "x" * 2**20}}, 413, "1,048,576"),
        ("bad", {"content": [b" " * 2**19] * 3, "headers": JSON}, 413, "1,048,576"),
        ("bad", {"json": {"text": "hi"}, "headers": {"Origin": "http://127.0.0.1:1"}}, 403, "origin"),
        ("bad", {"json": {"text": "hi"}, "headers": {"Sec-Fetch-Site": "same-site"}}, 403, "origin"),
        ("bad..id", {"json": {"text": "hi"}}, 422, "not a session id"),
        ("bad%00", {"json": {"text": "hi"}}, 422, "not a session id"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_stored(server, id, request_, status, words):
    response = server.client.post(f"sessions/{id}/messages", **request_)
    assert (response.status_code, words in response.json()["detail"]) == (status, True), response.text
    assert not list(Path(server.store).glob("bad*"))


@pytest.mark.parametrize("route", ["sessions/gone/messages", "sessions/gone/resume", "chat"])
def test_a_client_that_leaves_in_mid_request_is_no_error(server, route):
    head = f"POST /{route} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 9\r\n"
    with socket.create_connection(("127.0.0.1", server.client.base_url.port)) as client:
        client.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert b"100 Continue" in client.recv(100)  # The route is reading the body now.
    assert server.client.get("sessions/gone").status_code == 404 and "Traceback" not in server.log


def test_a_key_with_other_text_is_a_conflict(server):
    server.send("keyed", "one", key="k")
    seq = server.settled("keyed")["seq"]
    response = server.send("keyed", "two", key="k")
    assert (response.status_code, response.json()["error"]) == (409, "RequestConflict")
    assert server.get("sessions/keyed")["seq"] == seq


def test_any_string_is_a_message(server):
    server.client.post("sessions/odd/messages", content=rb'{"text": "a\u0000\ud800"}', headers=JSON).raise_for_status()
    assert server.settled("odd")["output"] == "Heard: a\x00\ufffd"


def test_the_list_is_paged_by_state_and_survives_damage(tmp_path):
    with Served(tmp_path) as server:
        for id in "abc":
            server.run(id, "hello")
        server.run("torn", "refund 1", "waiting")
        path = Path(server.store, "torn.jsonl")
        lines = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join([*lines[:2], b"garbage\n", *lines[3:]]))
        Path(server.store, "junk.jsonl").write_bytes(b"\x00\xff\n")
        first = server.get("sessions", state="completed", limit=2)
        second = server.get("sessions", state=["completed", "damaged"], after=first["next"])
        assert [row["id"] for row in first["sessions"] + second["sessions"]] == ["a", "b", "c", "junk"]
        assert second["next"] is None
        assert server.get("pending")["sessions"] == []
        assert "line 3" in server.settled("torn", "damaged")["detail"]
        assert [frame["event"] for frame in server.events("torn")] == ["session_start", "message", "error"]
        assert server.client.get("sessions/none").status_code == 404
        assert server.client.get("sessions/none/events").status_code == 404


PUBLIC = ("/health", "/callbacks/s")


def every_route(server):
    paths = server.get("openapi.json")["paths"]
    routes = [(method, re.sub("{.*?}", "s", path)) for path in paths for method in paths[path]]
    pages = ["/", "/openapi.json", "/view/", "/view/sessions", "/view/sessions/s", "/view/sessions/s/entries/1"]
    return [(method, path) for method, path in routes + [("get", page) for page in pages] if path not in PUBLIC]


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}])
def test_every_route_but_health_needs_the_token(server, headers):
    with httpx2.Client(base_url=server.url, headers=headers) as stranger:
        assert {stranger.request(*route).status_code for route in every_route(server)} == {401}
        assert stranger.get("health").json() == {"status": "ok"}
        assert stranger.head("health").status_code == 200


@pytest.mark.slow
def test_a_mounted_app_takes_its_hosts_check_and_lifespan(tmp_path):
    with Served(tmp_path, command=[sys.executable, "-m", "tests.support.host"]) as server:
        server.client.cookies["user"] = "staff"
        routes = every_route(server)
        del server.client.headers["Authorization"]
        assert server.run("s", "hello")["output"] == "Heard: hello"
        server.client.cookies.clear()
        assert {server.client.request(*route).json()["detail"] for route in routes} == {"Staff only."}
        server.client.cookies["user"] = "staff"
        with server.client.stream("GET", "sessions/s/events") as response:
            server.process.terminate()
            response.read()
        server.process.wait(60)


async def test_an_app_whose_lifespan_was_forgotten_says_so(tmp_path):
    transport = httpx2.ASGITransport(create_app(shop.agent, store=tmp_path, check=lambda: None))
    async with httpx2.AsyncClient(transport=transport, base_url="http://host") as client:
        response = await client.post("/sessions/s/messages", json={"text": "hello"})
    assert (response.status_code, "lifespan" in response.json()["detail"]) == (503, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_for_a_fleet_it_stores_and_runs_nothing(tmp_path, postgres_url):
    with pytest.raises(UsageError, match="postgresql://"):
        create_app(shop.agent, store=tmp_path, fleet=True)
    with Served(tmp_path, "--fleet", store=postgres_url) as server:
        assert server.send("s", "hello").status_code == 202
        store = open_store(postgres_url)
        entries = asyncio.run(store.outbox())
        assert list(entries) == ["s"]
        asyncio.run(store.acknowledge(entries))
        assert server.client.post("/sessions/s/resume").status_code == 202
        assert list(asyncio.run(store.outbox())) == ["s"]
        server.process.terminate()
        server.process.wait(60)
        server.kill()
        server.start()
        assert "turn_start" not in [frame["event"] for frame in server.events("s")]
        asyncio.run(shop.agent.session("s", store=postgres_url).resume())
        assert server.settled("s")["output"] == "Heard: hello"


def test_a_taken_port_and_a_missing_extra_are_explained(server):
    port = str(server.client.base_url.port)
    taken = forks.run([*SERVE, "--port", port, "--store", server.store], cwd=ROOT, capture_output=True, text=True)
    assert taken.returncode and f"Cannot listen on 127.0.0.1, port {port}" in taken.stderr
    without = "import sys; sys.modules['fastapi'] = None; from outlast.cli import main; main()"
    missing = subprocess.run([sys.executable, "-c", without, "ui"], capture_output=True, text=True)
    assert missing.returncode and "pip install '.[server]'" in missing.stderr
