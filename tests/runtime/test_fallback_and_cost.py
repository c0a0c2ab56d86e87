"""Fallback models, wrapped models, and what requests cost."""

import asyncio
import copy

import pytest
from msgspec.structs import replace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from outlast import Agent, Limits, Model, ModelError, Usage, UsageError, otel, tool
from outlast.messages import Reply, Text, UserMessage, text_of
from outlast.models import AnthropicModel, BilledError, Prices, ToolSpec
from tests.support.agents import Watched, call, events_of, until
from tests.support.strict_server import Call, Fail, StrictServer, Think


class Named(Watched):
    """A scripted model that first raises its `faults`, one for each attempt."""

    def __init__(self, name, *replies, faults=(), prices=None, **options):
        super().__init__(*replies, **options)
        self.name, self.faults, self.prices, self.attempts = name, list(faults), prices, 0

    async def reply(self, request, on_text):
        self.attempts += 1
        if self.faults:
            raise self.faults.pop(0)
        return await super().reply(request, on_text)


def down(times, wait=0):
    return [ModelError("overloaded", "transient", wait)] * times


async def authors(session):
    return [event.model for event in await events_of(session, "reply")]


async def page():
    return "x" * 400


async def test_the_next_model_takes_over_and_the_first_comes_back(tmp_path):
    paid, heard = [], []
    script = [[call("pay")], [call("page")], "Done."]
    first, second = Named("a", *script, faults=down(7)), Named("b", *script)
    tools = [page, tool(lambda: paid.append(1), name="pay")]
    session = Agent([first, second], tools=tools, on_event=heard.append).session(store=tmp_path)
    assert (await session.run("Go")).output == "Done."
    assert (await authors(session), paid) == (["b", "b", "a"], [1])
    assert first.attempts == 6 + 1 + 1  # Only the first request waited for its retries.
    assert sum(event.type == "retrying" for event in heard) == 7


@pytest.mark.parametrize("kind", ["fatal", "rejected", "overflow", "reasoning", "transient"])
async def test_a_failure_that_nothing_mends_goes_to_the_next_model_at_once(tmp_path, kind):
    first = Named("a", faults=[ModelError("no", kind, retry_after=60)])
    assert (await Agent([first, Named("b", "Done.")]).run("Go", store=tmp_path)).output == "Done."
    assert first.attempts == 1


async def test_when_all_fail_the_error_names_each_and_the_turn_resumes(tmp_path):
    models = [Named("a", "Done.", faults=[ModelError("bad key")]), Named("b", faults=down(6))]
    session = Agent(models).session(store=tmp_path)
    with pytest.raises(ModelError, match=r"bad key.*overloaded") as failure:
        await session.run("Go")
    assert failure.value.kind == "transient" and (await session.resume()).output == "Done."
    with pytest.raises(UsageError, match="empty"):
        Agent([])


async def test_a_cancel_cuts_a_wait_short_and_asks_no_other_model(tmp_path):
    first, second = Named("a", faults=down(1, wait=9)), Named("b", "Done.")
    session = Agent([first, second]).session(store=tmp_path)
    task = asyncio.create_task(session.run("Go"))
    await until(lambda: first.attempts)
    await session.cancel()
    assert ((await task).status, first.attempts, second.attempts) == ("cancelled", 1, 0)


class Router(Model):
    def __init__(self, name, models):
        self.name, self.models = name, models

    async def reply(self, request, on_text):
        try:
            return await self.models[0].reply(request, on_text)
        except ModelError:
            return await self.models[1].reply(request, on_text)


@pytest.mark.parametrize("wrapper", [None, "router:1", "anthropic:a"])
async def test_signed_reasoning_returns_only_to_its_author(tmp_path, monkeypatch, wrapper):
    def respond(seen):
        model = seen.body["model"]
        return Fail(403) if (model, seen.replies) == ("a", 1) else [Think(f"thought of {model}"), "Ok."]

    with StrictServer(respond) as server:
        server.patch(monkeypatch)
        models = [AnthropicModel("a"), AnthropicModel("b")]
        agent = Agent(Router(wrapper, models) if wrapper else models)
        for prompt in "123":
            await agent.run(prompt, session="s", store=tmp_path)
    sent = [(seen.body["model"], b"of a" in seen.raw, b"of b" in seen.raw) for seen in server.requests]
    assert sent[2:] == [("b", False, False), ("a", True, False)] and server.refusals == []


class Caching(Model):
    """Uses `memo` as documented, to encode each message once."""

    name, encoded = "caching", 0

    async def reply(self, request, on_text):
        sent = request.memo.setdefault("sent", [request.instructions])
        for message in request.messages[len(sent) - 1 :]:
            sent.append(text_of(getattr(message, "content", None) or message.parts))
            self.encoded += 1
        self.sent = list(sent)
        return Reply((Text("Ok."),))


class Changing(Model):
    def __init__(self, inner, change):
        self.inner, self.name, self.change = inner, inner.name, change

    async def reply(self, request, on_text):
        return await self.inner.reply(self.change(request), on_text)


def add_note(request):
    return replace(request, messages=[*request.messages, UserMessage("note")])


def redact_later(request):
    return replace(request, messages=[UserMessage("***"), *request.messages[1:]]) if request.replies else request


def add_note_in_place(request):
    request.messages.append(UserMessage("note"))
    return request


def redact_once_in_place(request):
    if not request.replies:
        request.messages[0] = UserMessage("***")
    return request


def redact_later_in_place(request):
    if request.replies:
        request.messages[0] = UserMessage("***")
    return request


def instruct(request):
    return replace(request, instructions=f"Step {request.replies}")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (add_note, ["", "one", "Ok.", "two", "note"]),
        (redact_later, ["", "***", "Ok.", "two"]),
        (add_note_in_place, ["", "one", "Ok.", "two", "note"]),
        (redact_once_in_place, ["", "one", "Ok.", "two"]),
        (redact_later_in_place, ["", "***", "Ok.", "two"]),
        (instruct, ["Step 1", "one", "Ok.", "two"]),
    ],
)
async def test_a_wrapped_model_sends_what_the_wrapper_gave_it(tmp_path, monkeypatch, change, expected):
    with StrictServer(["Ok."]) as server:
        server.patch(monkeypatch)
        for inner in (own := Caching(), AnthropicModel("a")):
            session = Agent(Changing(inner, change)).session(store=tmp_path)
            await session.run("one")
            await session.run("two")
    last = server.requests[-1]
    assert own.sent == expected == [last.system, *(item.text for item in last.items)]


async def test_a_change_in_place_reaches_neither_a_retry_nor_the_next_step(tmp_path, monkeypatch):
    def add_tool(request):
        request.tools.append(ToolSpec("extra", "", {}))
        assert copy.deepcopy(request.messages) == request.messages
        return add_note_in_place(request)

    with StrictServer([Call("extra"), "Ok."]) as server:
        server.patch(monkeypatch).inject(Fail(429, headers={"retry-after": "0"}))
        await Agent(Changing(AnthropicModel("a"), add_tool)).run("one", store=tmp_path)
    assert [(seen.tools, seen.raw.count(b'"note"')) for seen in server.requests] == [(["extra"], 1)] * 3


async def test_an_unchanged_history_is_encoded_once_and_models_share_no_memo(tmp_path):
    first, second = Caching(), Caching()

    def fail_later(request):
        if request.replies == 3:
            raise ModelError("down")
        return replace(request, cache_key="mine")

    session = Agent([Changing(first, fail_later), second]).session(store=tmp_path)
    for prompt in "1234":
        await session.run(prompt)
    assert (first.encoded, second.encoded) == (5, 7)


async def test_dollars_are_recorded_at_the_prices_of_the_model_that_answered(tmp_path):
    usage = Usage(1_000_000, 100_000, cache_read_tokens=500_000, cache_write_tokens=100_000)
    first = Named("a", faults=[BilledError("cut", usage=Usage(1_000_000))], prices={"input": 1, "output": 1})
    second = Named("b", "Done.", usage=usage, prices=Prices(3, 15, cache_read=0.3, cache_write=3.75))
    result = await Agent([first, second]).run("Go", session="s", store=tmp_path)
    assert result.usage.dollars == pytest.approx(1 + 1.2 + 0.15 + 0.375 + 1.5)
    assert (await Agent(Named("free")).session("s", store=tmp_path).resume()).usage == result.usage
    assert (await Agent(Named("c", "Done.", usage=usage)).run("Go", store=tmp_path)).usage.dollars is None


@pytest.mark.parametrize(
    "name", ["anthropic:claude-sonnet-4-5", "openai-chat:anthropic/claude-sonnet-4.5", "openai-chat:deepseek-chat"]
)
async def test_a_limit_prices_children_from_the_list_and_stops_the_tree(tmp_path, name):
    helper = Named(name, *[[call("page")]] * 500, usage=Usage(10_000, 1_000))
    model = Named("own", [call("helper", message="Go")], "Done.", prices=Prices(0, 0))
    agent = Agent(model, subagents=[Agent(helper, name="helper", tools=[page])], limits=Limits(dollars=0.1))
    result = await agent.run("Go", store=tmp_path)
    assert (result.status, result.reason) == ("stopped", "dollars")
    assert 0.1 <= result.usage.dollars < 0.1 + result.usage.dollars / helper.attempts


async def test_a_limit_with_no_known_price_is_an_error_before_any_request(tmp_path):
    model = Named("own", "Done.", prices=Prices(1, 1))
    child = Agent([model, Named("openai-chat:my-tuned-model")], name="helper")
    with pytest.raises(UsageError, match="No price is known for openai-chat:my-tuned-model"):
        await Agent(model, subagents=[child], limits=Limits(dollars=1)).run("Go", store=tmp_path)
    assert model.attempts == 0


@pytest.mark.parametrize("prices", [{"input": 1}, {"input": -1, "output": 1}, {"input": "1", "output": 1}, 3])
def test_bad_prices_are_refused(prices):
    with pytest.raises(UsageError, match="price"):
        AnthropicModel("a", prices=prices)


async def test_failed_attempts_use_up_a_budget(tmp_path):
    model = Named("a", "Done.", faults=[BilledError("cut", "transient", 0, Usage(400))] * 5)
    result = await Agent([model, Named("b", "Done.")], limits=Limits(tokens=1000)).run("Go", store=tmp_path)
    assert (result.reason, result.usage, model.attempts) == ("tokens", Usage(1200), 3)


@pytest.mark.parametrize("summary", ["s" * 3900, "", "<think>Hm.</think>"], ids=["long", "empty", "thoughts"])
async def test_summaries_that_are_not_used_count_toward_limits(tmp_path, summary):
    billed = []

    class Wordy(Watched):
        async def reply(self, request, on_text):
            billed.append(1000 if request.purpose == "summary" else 2)
            return replace(await super().reply(request, on_text), usage=Usage(billed[-1]))

    model = Wordy(*[[call("page")]] * 12, "Done.", summary=summary)
    result = await Agent(model, tools=[page], limits=Limits(context_tokens=600, tokens=1500)).run("Go", store=tmp_path)
    assert (result.reason, result.usage.total_tokens, billed.count(1000)) == ("tokens", sum(billed), 2)


async def test_a_compaction_on_request_falls_back_and_records_what_failed(tmp_path):
    first = Named("a", *[[call("page")]] * 5, "Done.", summary="", usage=Usage(5))
    session = Agent([first, Named("b", summary="SUMMARY")], tools=[page]).session(store=tmp_path)
    await session.run("Go")
    assert await session.compact()
    billed, compaction, end = (await events_of(session))[-3:]
    assert (billed.usage, billed.model, end.type) == (
        Usage(5),
        "a",
        "in_flight_end",
    ) and "SUMMARY" in compaction.summary


async def test_usage_summed_over_a_search_loop_starts_no_compaction(tmp_path):
    searched = Reply((Text("x" * 4000),), usage=Usage(900_000), context_tokens=3000)
    session = Agent(Watched(*[searched] * 5, summary="SUMMARY")).session(store=tmp_path)
    for prompt in "12345":
        assert (await session.run(prompt)).usage == Usage(900_000)
    assert await events_of(session, "compaction") == []


async def test_each_attempt_has_a_span_with_its_own_model_and_cost(tmp_path):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    first = Named("a", faults=[BilledError("cut", usage=Usage(500_000))], prices=Prices(1, 1))
    second = Named("b", "Done.", usage=Usage(1_000_000, cache_write_tokens=7), prices=Prices(2, 2))
    otel.configure(tracer_provider=provider)
    try:
        await Agent([first, second]).run("Go", store=tmp_path)
    finally:
        otel.configure()
    names = ("gen_ai.request.model", "outlast.usage.dollars", "gen_ai.usage.cache_write.input_tokens")
    attempts = [[span.attributes[name] for name in names] for span in exporter.get_finished_spans()[:2]]
    assert attempts == [["a", 0.5, 0], ["b", 2, 7]]
