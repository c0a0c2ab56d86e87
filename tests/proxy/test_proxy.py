"""`outlast mcp-proxy`, between the official MCP client and a real server, in both eras of the protocol."""

import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import mcp_types as types
import pytest
from mcp import Client, StdioServerParameters

from outlast import Guard, NotHappened, Session
from tests.support import forks
from tests.support.agents import until

SERVER = str(Path(__file__).parents[1] / "support" / "mcp_server.py")
OUTLAST = str(Path(sys.executable).with_name("outlast"))


class Rig:
    def __init__(self, folder):
        self.folder, self.guard = folder, Guard(folder / "store")
        self.upstream = ["--", sys.executable, SERVER, str(folder), "legacy"]

    def arguments(self, *flags, policy=None):
        if policy:
            (self.folder / "policy.json").write_text(json.dumps(policy), encoding="utf-8-sig")
            flags = (*flags, "--policy", str(self.folder / "policy.json"))
        return ["mcp-proxy", "--store", str(self.folder / "store"), *flags, *self.upstream]

    @contextmanager
    def serving(self, mode):
        command = [sys.executable, SERVER, str(self.folder), mode]
        if mode in ("stdio", "legacy"):
            self.upstream = ["--", *command]
            yield
            return
        with forks.Popen(command, stdout=subprocess.PIPE, preload=["mcp.server"]) as server:
            try:
                server.stdout.readline()
                url = f"http://127.0.0.1:{(self.folder / 'port').read_text()}/mcp"
                self.upstream = ["--url", url, "--header", "Authorization: Bearer s3cret"]
                yield
            finally:
                server.kill()

    @asynccontextmanager
    async def client(self, mode="auto", choices=None, **policy):
        """`choices` are what its user picks, in order. None dismisses the form."""

        async def user(context, params):
            choice = choices.pop(0)
            if choice is None:
                return types.ElicitResult(action="cancel")
            assert choice in params.requested_schema["properties"]["decision"]["enum"]
            return types.ElicitResult(action="accept", content={"decision": choice})

        command = StdioServerParameters(command=OUTLAST, args=self.arguments("--scope", "s", policy=policy))
        async with Client(command, mode=mode, elicitation_callback=user if choices else None) as client:
            yield client

    @contextmanager
    def raw(self, *flags, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with forks.Popen([OUTLAST, *self.arguments(*flags, **options)], **pipes) as self.proxy:
            try:
                assert self.proxy.stdout.readline() == b"Starting up...\n"
                yield
            finally:
                self.proxy.stdin.close()

    def send(self, message):
        self.proxy.stdin.write(message if isinstance(message, bytes) else json.dumps(message).encode() + b"\n")
        self.proxy.stdin.flush()

    def ask(self, message):
        self.send(message)
        return json.loads(self.proxy.stdout.readline())

    def calls(self, tool):
        log = (self.folder / "log").read_text().splitlines() if (self.folder / "log").exists() else []
        return [entry for entry in map(json.loads, log) if entry.get("tool") == tool]


def request(name, id=1, meta=None, **arguments):
    params = {"name": name, "arguments": arguments, "_meta": meta or {}}
    return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}


def text_of(response):
    return response["result"]["content"][0]["text"]


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("server", "era"),
    [
        ("stdio", "auto"),
        ("stdio", "legacy"),
        ("http", "auto"),
        ("http", "legacy"),
        ("json", "auto"),
        ("legacy-sse", "auto"),
    ],
)
async def test_the_official_client_works_and_its_user_decides_about_a_held_repeat(rig, server, era):
    choices = [None, "The earlier call took effect", "Do not run it", "Run it"]
    with rig.serving(server):
        async with rig.client(era, choices, hang={"timeout": 1}, env={"approval": True}) as client:
            assert (client.protocol_version < "2026") == (era == "legacy" or server == "legacy-sse")
            assert (await client.list_tools()).tools
            for _ in range(2):  # With no fault, nothing is held.
                assert (await client.call_tool("refund", {"order": "7"})).content[0].text == "did refund"
            assert (await client.call_tool("fail", {})).is_error
            assert "may have taken effect" in (await client.call_tool("hang", {"n": 1})).content[0].text
            dismissed = await client.call_tool("hang", {"n": "one"})
            assert dismissed.is_error and "outlast pending" in dismissed.content[0].text
            assert "denied" in (await client.call_tool("hang", {"n": "one"})).content[0].text
            assert not (await client.call_tool("env", {})).is_error
    assert choices == [] and [len(rig.calls(name)) for name in ("refund", "hang", "env")] == [2, 1, 1]
    assert len({entry["key"] for entry in rig.calls("refund")}) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("status", "held"), [(504, True), (429, False)])
async def test_a_gateways_timeout_holds_the_repeat_and_a_refusal_does_not(rig, status, held):
    with rig.serving("http"):
        async with rig.client() as client:
            (rig.folder / "status").write_text(str(status))
            assert str(status) in (await client.call_tool("refund", {"order": "7"})).content[0].text
            (rig.folder / "status").unlink()
            assert (await client.call_tool("refund", {"order": "7"})).is_error == held
    assert len(rig.calls("refund")) == (not held)


@pytest.mark.parametrize("fault", ["the proxy is killed", "the client dies", "the client cancels", "the server dies"])
async def test_an_interrupted_call_holds_its_reworded_repeat_in_the_next_process(rig, fault):
    name, thread = "die_once" if fault == "the server dies" else "hang", {"threadId": "t1"}
    with rig.raw():
        rig.send(request(name, meta=thread, order=7))
        await until(lambda: rig.calls(name))
        if fault == "the proxy is killed":
            os.kill(rig.proxy.pid, signal.SIGKILL)
        elif fault == "the client cancels":
            rig.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}})
            await until(lambda: "notifications/cancelled" in (rig.folder / "log").read_text())
        elif fault == "the server dies":
            assert "may have taken effect" in text_of(json.loads(rig.proxy.stdout.readline()))
    (rig.folder / "replies").write_text(json.dumps({"tools/call hang": '{"content":[{"type":"text","text":"ok"}]}'}))
    with rig.raw():
        assert "held" in text_of(rig.ask(request(name, meta=thread, order="7"))) and len(rig.calls(name)) == 1
        [summary] = await rig.guard.store.summaries()
        [pending] = await (session := Session(summary.id, store=rig.guard.store)).pending()
        assert pending.idempotency_key == rig.calls(name)[0]["key"]
        await session.resolve(pending.id, NotHappened())
        assert not rig.ask(request(name, 2, thread, order="7"))["result"].get("isError")
    assert len(rig.calls(name)) == 2


def test_the_same_call_id_gets_the_recorded_result_after_a_restart(rig):
    responses = []
    for id in (1, "b"):
        with rig.raw():
            responses.append(rig.ask(request("refund", id, {"claudecode/toolUseId": "toolu_1"}, order="7")))
    assert [response["id"] for response in responses] == [1, "b"] and len(rig.calls("refund")) == 1
    assert responses[0]["result"] == responses[1]["result"]


async def test_an_approval_for_one_server_does_not_cover_another_in_the_same_conversation(rig):
    asked, policy = request("refund", meta={"threadId": "t1"}, order="7"), {"refund": {"approval": True}}
    with rig.raw(policy=policy):
        assert str(rig.folder / "store") in text_of(rig.ask(asked))
    [summary] = await rig.guard.store.summaries()
    session = Session(summary.id, store=rig.guard.store)
    await session.approve((await session.pending())[0].id)
    rig.upstream[-2] += "/"  # Another command is another server.
    with rig.raw(policy=policy):
        assert "held" in text_of(rig.ask(asked)) and rig.calls("refund") == []


@pytest.mark.parametrize(
    ("field", "found", "structured"),
    [("result", "paid", {"result": "paid"}), ("id", {"id": "r1"}, {"id": "r1"}), ("id", "paid", None)],
)
def test_an_output_that_the_server_did_not_give_is_a_success_only_if_it_fits_the_schema(rig, field, found, structured):
    schema = {"type": "object", "properties": {field: {"type": "string"}}, "required": [field]}
    listed = {"tools": [{"name": "hang", "inputSchema": {"type": "object"}, "outputSchema": schema}]}
    (rig.folder / "replies").write_text(json.dumps({"tools/list": json.dumps(listed)}))
    (rig.folder / "checks.py").write_text(f"import outlast\nfound = lambda *_: outlast.Happened({found!r})")
    with rig.raw(policy={"hang": {"timeout": 0.01, "verify": f"{rig.folder}/checks.py:found"}}):
        rig.ask({"jsonrpc": "2.0", "id": 0, "method": "tools/list"})
        response = rig.ask(request("hang"))
    assert response["result"].get("structuredContent") == structured
    assert response["result"]["isError"] == ("did take effect" in text_of(response)) == (structured is None)


def test_all_but_tool_calls_passes_unchanged_and_no_call_slips_past(rig):
    odd = '{ "b":1.50,  "a":"\\ud83d" }'
    (rig.folder / "replies").write_text(json.dumps({"vendor/thing": odd}))
    with rig.raw():
        rig.send(b'\r\n{"jsonrpc":"2.0", "id":"x", "method":"vendor/thing"}\r\n')
        assert rig.proxy.stdout.readline() == b'{"jsonrpc":"2.0","id":"x","result":%s}\r\n' % odd.encode()
        rig.send({key: value for key, value in request("refund").items() if key != "id"})
        for bad in ([request("refund")], b"{'method': 'tools/call'}\n", request("refund") | {"params": {"name": 7}}):
            assert "error" in rig.ask(bad)
    assert rig.calls("refund") == []


def test_a_servers_own_request_for_input_passes_and_its_retry_keeps_the_key(rig):
    asking = {"resultType": "input_required", "requestState": "theirs"}
    (rig.folder / "replies").write_text(json.dumps({"tools/call": json.dumps(asking)}))
    with rig.raw():
        assert rig.ask(request("refund", order="7"))["result"] == asking
        (rig.folder / "replies").unlink()
        assert text_of(rig.ask(request("refund", 2, order="7"))) == "did refund"
    assert len({entry["key"] for entry in rig.calls("refund")}) == 1


def test_nothing_runs_while_the_policy_names_a_tool_that_the_server_lacks(rig):
    with rig.raw(policy={"pay_back": {"approval": True}}):
        assert "policy names pay_back" in text_of(rig.ask(request("refund", order="7")))
        listed = rig.ask({"jsonrpc": "2.0", "id": 2, "method": "tools/list"})
    assert "policy names pay_back" in listed["error"]["message"] and rig.calls("refund") == []


def test_nothing_runs_while_an_identity_names_an_argument_that_the_tool_lacks(rig):
    with rig.raw(policy={"refund": {"identity": ["ordre"]}}):
        assert "name the argument 'ordre'" in text_of(rig.ask(request("refund", order="7")))
    assert rig.calls("refund") == []


async def test_a_policy_can_name_a_verify_and_keep_approvals_from_the_client(rig):
    (rig.folder / "checks.py").write_text(
        "import outlast\ndef found(*_):\n print('noise')\n return outlast.Happened('found')"
    )
    policy = {"hang": {"timeout": 0.2, "verify": f"{rig.folder}/checks.py:found"}, "refund": {"approval": True}}
    capable = {"io.modelcontextprotocol/clientCapabilities": {"elicitation": {}}}
    with rig.raw("--no-elicit", "--scope", "s", policy=policy):
        assert text_of(rig.ask(request("hang"))) == "found"
        asked = request("refund", 2, capable, order="7")
        assert "held" in text_of(rig.ask(asked))
        [pending] = await rig.guard.session("s").pending()
        answer = {"outlast": {"action": "accept", "content": {"decision": "Run it"}}}
        asked["params"] |= {"requestState": f"outlast:{pending.id}", "inputResponses": answer}
        assert "held" in text_of(rig.ask(asked)) and rig.calls("refund") == []
        await rig.guard.session("s").approve(pending.id)
        assert text_of(rig.ask(asked)) == "did refund"


def test_a_call_is_not_sent_if_the_store_cannot_be_written(rig):
    (rig.folder / "store").write_text("a file")
    with rig.raw():
        assert "was not run" in text_of(rig.ask(request("refund", order="7")))
    assert rig.calls("refund") == []


@pytest.mark.parametrize(
    ("policy", "upstream", "told"),
    [
        ({"refund": {"aproval": True}}, ["--", "x"], "aproval"),
        ({"refund": ["order"]}, ["--", "x"], "must map"),
        (None, ["--", "no-such-program"], "Cannot start"),
        (None, [], "either"),
    ],
)
def test_a_mistake_is_named(rig, policy, upstream, told):
    rig.upstream = upstream
    done = forks.run([OUTLAST, *rig.arguments(policy=policy)], input="", capture_output=True, text=True)
    assert done.returncode and told in done.stderr and "Traceback" not in done.stderr
