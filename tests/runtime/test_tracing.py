import json
import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from outlast import Agent, Usage, otel, tool
from outlast.errors import ToolError
from outlast.testing import Clock, ScriptedModel
from tests.support.agents import call
from tests.support.depot import Depot


@pytest.fixture
def traced():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    otel.configure(tracer_provider=provider)
    yield provider, exporter
    otel.configure()


async def test_spans_nest_and_hold_no_content(traced, tmp_path):
    provider, exporter = traced

    def look_up(order: str):
        with provider.get_tracer("user").start_as_current_span("query"):
            raise ToolError(f"no order {order}")

    child = Agent(ScriptedModel([[call("look_up", order="SECRET")], "SECRET"]), name="clerk", tools=[look_up])
    model = ScriptedModel([[call("clerk", message="SECRET")], "SECRET"], usage=Usage(7, 3, 2))
    await Agent(model, name="desk", subagents=[child]).run("SECRET", session="s", store=tmp_path)

    spans = exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    assert {(span.name, span.parent and names[span.parent.span_id]) for span in spans} == {
        ("invoke_agent desk", None),
        ("chat scripted", "invoke_agent desk"),
        ("invoke_agent clerk", "invoke_agent desk"),
        ("chat scripted", "invoke_agent clerk"),
        ("execute_tool look_up", "invoke_agent clerk"),
        ("query", "execute_tool look_up"),
    }
    assert not any("SECRET" in span.to_json() for span in spans if span.name != "query")
    chat, failed = spans[0], next(span for span in spans if span.name.startswith("execute_tool"))
    assert chat.kind is SpanKind.CLIENT
    assert chat.attributes["gen_ai.conversation.id"] == "s"
    assert chat.attributes["gen_ai.usage.input_tokens"] == 7
    assert chat.attributes["gen_ai.response.finish_reasons"] == ("tool_call",)
    assert (failed.status.status_code, failed.attributes["error.type"]) == (StatusCode.ERROR, "tool_error")


async def test_a_resume_links_back_and_reports_only_new_work(traced, tmp_path):
    _, exporter = traced
    tools = [tool(lambda: "found", name="look"), tool(lambda: "paid", name="pay", approval=True)]
    agent = Agent(ScriptedModel([[call("look")], [call("pay")], "Done."]), tools=tools)
    waiting = await agent.run("Go", session="s", store=tmp_path)
    first = exporter.get_finished_spans()[-1]
    exporter.clear()

    await agent.session("s", store=tmp_path).approve(waiting.pending[0].id)
    await agent.session("s", store=tmp_path).resume()
    await agent.session("s", store=tmp_path).resume()

    spans = exporter.get_finished_spans()
    assert [span.name for span in spans] == ["execute_tool pay", "chat scripted", "invoke_agent agent"]
    assert [(link.context.trace_id, link.context.span_id) for link in spans[-1].links] == [
        (first.context.trace_id, first.context.span_id)
    ]
    assert (first.attributes["outlast.state"], spans[-1].attributes["outlast.state"]) == ("waiting", "completed")


async def test_steps_waits_and_undos_have_spans_once_under_their_call(traced, tmp_path):
    async def body(ctx):
        await ctx.step("first", depot.effect("book", undo=True))
        await ctx.wait("dock", timeout=60)
        raise ValueError("no room")

    depot = Depot(tmp_path)
    session = depot.deploy(body)
    with Clock() as clock:
        await session.run("Go")
        clock.advance(30)
        await session.signal("dock")
        await session.resume()
    spans = traced[1].get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    step, wait, undo = own = [span for span in spans if "outlast.step" in span.attributes]
    assert [span.attributes["outlast.operation"] for span in own] == ["step", "signal", "undo"]
    assert [span.name for span in own] == ["execute_tool book", "wait dock", "execute_tool book"]
    assert [names[span.parent.span_id] for span in (step, wait)] == ["execute_tool ship"] * 2
    assert wait.attributes["outlast.waited_seconds"] == 30 and undo.attributes["outlast.step"] == "first"


async def test_content_is_captured_on_request(traced, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    agent = Agent(ScriptedModel([[call("look", order=7)], "Done."]), tools=[tool(lambda order: "found", name="look")])
    await agent.run("Go", store=tmp_path)
    _, executed, chat, _ = traced[1].get_finished_spans()
    assert executed.attributes["gen_ai.tool.call.arguments"] == '{"order":7}'
    assert [m["role"] for m in json.loads(chat.attributes["gen_ai.input.messages"])] == ["user", "assistant", "tool"]
    assert json.loads(chat.attributes["gen_ai.output.messages"])[0]["parts"] == [{"type": "text", "content": "Done."}]


def test_the_global_provider_needs_no_set_up(tmp_path):
    program = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from outlast import Agent
from outlast.testing import ScriptedModel
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
Agent(ScriptedModel(["Hello."])).run_sync("Hi")
"""
    assert "invoke_agent agent" in subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)


@pytest.mark.parametrize(
    ("library", "use", "extra"),
    [
        ("opentelemetry", "import outlast.otel", "otel"),
        ("psycopg", "outlast.Session('s', store='postgresql://127.0.0.1/none')", "postgres"),
    ],
)
def test_a_missing_extra_names_its_install_command(library, use, extra):
    program = f"import sys; sys.modules[{library!r}] = None; import outlast; {use}"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert f"pip install '.[{extra}]'" in error


async def test_a_turn_runs_while_opentelemetry_is_half_imported(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.trace", type(sys)("opentelemetry.trace"))
    assert (await Agent(ScriptedModel(["Hello."])).run("Hi", store=tmp_path)).output == "Hello."
