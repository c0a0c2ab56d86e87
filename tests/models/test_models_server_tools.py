"""What happens on the provider's side: its tools, fallbacks, citations and cache."""

import pytest

from outlast import Agent, tool
from outlast.messages import Text, Usage, UserMessage
from outlast.models import AnthropicModel, Request, resolve_model
from tests.support.strict_server import Answer, Block, Call, Fail, StrictServer, Think

CLAUDE = "anthropic:strict"
SEARCH = Block({"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}})
FOUND = Block({"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []})
FALLBACK = Block({"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}})


@pytest.fixture
def server(monkeypatch):
    with StrictServer() as strict:
        yield strict.patch(monkeypatch)
    assert strict.refusals == []


def look(n: int = 0) -> str:
    return "ok"


async def ask(model):
    return await resolve_model(model).reply(Request(messages=[UserMessage("Hi")]), len)


def test_a_call_before_a_fallback_block_does_not_run(server, tmp_path):
    paid = []

    def refund(order: str) -> str:
        paid.append(order)
        return "ok"

    declined = [Think(), "So", Call("refund", {"order": "6"}), SEARCH, FALLBACK, Call("refund", {"order": "7"})]
    server.script = [[*declined, FALLBACK, Call("refund", {"order": "8"})], "Done."]
    Agent(CLAUDE, tools=[refund]).run_sync("Go", store=tmp_path)
    replayed = [block["type"] for block in server.requests[1].body["messages"][1]["content"]]
    assert (paid, replayed) == (["8"], ["text", "fallback", "fallback", "tool_use"])


@pytest.mark.parametrize("interruption", ["cancel", "send", "outage"])
async def test_an_open_server_tool_is_dropped_when_the_user_speaks(server, tmp_path, interruption):
    server.script = [[SEARCH, Call("look")], "Done."]
    session = Agent(CLAUDE, tools=[tool(approval=True)(look)]).session(store=tmp_path)
    (pending,) = (await session.run("Go")).pending
    if interruption == "cancel":
        await session.cancel()
    elif interruption == "send":
        await session.send("Be brief.")
        await session.approve(pending.id)
        await session.resume()
    else:
        await session.approve(pending.id)
        server.inject(Fail(403))
        with pytest.raises(Exception, match="403"):
            await session.resume()
        assert b"srvtoolu_1" in server.requests[-1].raw
    assert (await session.run("Hello")).output == "Done."
    assert b"srvtoolu_1" not in server.requests[-1].raw


@pytest.mark.parametrize(("year", "reused"), [(2001, None), (2999, "c1")])
async def test_running_code_gets_its_container_and_its_caller_back(server, tmp_path, year, reused):
    code = Block(SEARCH.data | {"name": "code_execution"})
    caller = {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}
    call = Block({"type": "tool_use", "id": "toolu_1", "name": "look", "input": {}, "caller": caller})
    container = {"id": "c1", "expires_at": f"{year}-01-01T00:00:00Z"}
    server.script = [Answer(code, call, container=container), [FOUND, "Done."], "Again."]
    session = Agent(CLAUDE, tools=[look]).session(store=tmp_path)
    await session.run("Go")
    await session.run("More")
    assert [seen.body.get("container") for seen in server.requests] == [None, "c1", reused]
    assert server.requests[-1].body["messages"][1]["content"] == [code.data, call.data]


async def test_citations_are_stored_and_sent_back(server, tmp_path):
    cited = {"type": "text", "text": "Found.", "citations": [{"type": "web_search_result_location", "url": "u"}] * 2}
    server.script = [[SEARCH, FOUND, Block(cited)], "Done."]
    for prompt in ("Go", "More"):
        await Agent(CLAUDE).session("s", store=tmp_path).run(prompt)
    assert server.requests[1].body["messages"][1]["content"][-1] == cited


async def test_a_search_loop_is_billed_in_full_but_is_not_the_size_of_the_context(server):
    steps = [{"type": "message", "input_tokens": 400, "output_tokens": 5}, {"type": "compaction", "input_tokens": 70}]
    usage = {"input_tokens": 900, "output_tokens": 9}
    server.inject(*(Answer(SEARCH, FOUND, "Found.", usage=usage | more) for more in ({"iterations": steps}, {})))
    replies = [await ask(CLAUDE) for _ in range(3)]
    assert [reply.context_tokens for reply in replies] == [405, 0, None]
    assert replies[0].usage == Usage(970, 9)


def message(text, phase):
    content = [{"type": "output_text", "text": text}]
    return Block({"type": "message", "role": "assistant", "phase": phase, "content": content})


@pytest.mark.parametrize(
    ("name", "parts", "marks", "stop"),
    [
        (CLAUDE, ["I'll search.", SEARCH, FOUND, "It is ", "42."], [True, False, False], "end"),
        (CLAUDE, ["It is 42.", SEARCH, FOUND], [False], "end"),
        ("openai:strict", ["I'll search.", Block({"type": "web_search_call"}), "42."], [True, False], "end"),
        ("openai:strict", [message("Wait.", "commentary"), message("42.", "final_answer")], [True, False], "end"),
        ("openai:strict", [message("Wait.", "a_later_phase")], [True], "pause"),
    ],
)
async def test_commentary_is_marked(server, name, parts, marks, stop):
    server.inject(parts)
    reply = await ask(name)
    assert ([part.commentary for part in reply.parts if isinstance(part, Text)], reply.stop) == (marks, stop)


def test_the_cache_stays_in_reach_after_many_parallel_calls(server, tmp_path):
    server.script = [[Think(), *(Call("look", {"n": n}) for n in range(count))] for count in (2, 12, 2)] + ["Done."]
    Agent(CLAUDE, tools=[look]).run_sync("Go", store=tmp_path)
    previous_end = 0
    for seen in server.requests:
        blocks = [block for sent in seen.body["messages"] for block in sent["content"]]
        markers = [at for at, block in enumerate(blocks) if "cache_control" in block] + [len(blocks) - 1]
        assert any(0 <= marker - previous_end < 20 for marker in markers)
        previous_end = len(blocks) - 1


@pytest.mark.parametrize(
    ("prices", "per_million"),
    [
        (True, (3.75, 6)),
        ({"input": 3, "output": 15, "cache_write": 3.75}, (3.75, 6)),
        ({"input": 3, "output": 15, "cache_write_1h": 5}, (3, 5)),
    ],
)
def test_a_cache_write_for_an_hour_has_its_own_price(server, tmp_path, prices, per_million):
    written = {"ephemeral_5m_input_tokens": 1000, "ephemeral_1h_input_tokens": 20_000}
    usage = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 21_000, "cache_creation": written}
    server.inject(Answer(Call("look", {}), usage=usage), Answer("Done.", usage=usage))
    result = Agent(AnthropicModel("claude-sonnet-4-5", prices=prices), tools=[look]).run_sync("Go", store=tmp_path)
    assert (result.usage.cache_write_tokens, result.usage.cache_write_1h_tokens) == (42_000, 40_000)
    assert result.usage.dollars == pytest.approx((2000 * per_million[0] + 40_000 * per_million[1]) / 1e6)
