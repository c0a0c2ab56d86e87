"""Logs, and metrics as Prometheus reads them."""

import logging
from datetime import timedelta

import pytest
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import REGISTRY

from outlast import Agent, Guard, Limits, ModelError, Runner, ToolError, Usage, otel, tool
from outlast.testing import Clock
from tests.support.agents import Crash, Watched, call, until


async def eventful_day(store):
    """A crash, a model error, a failure, a hold, a limit, and two answers from the record."""
    faults, errors = [Crash(), ToolError("No such order.")], [ModelError("overloaded", "transient", 0)]

    @tool(identity=["order"])
    def refund(order: str) -> str:
        if faults:
            raise faults.pop(0)
        return "private result"

    def flaky(request):
        if errors:
            raise errors.pop()
        return [call("refund", order="private 2")]

    first = [call("refund", order="private 1")]
    model = Watched(first, flaky, [call("refund", order="private 3")], first, usage=Usage(10, 2, dollars=0.25))
    agent = Agent(model, name="desk", tools=[refund])
    with pytest.raises(Crash):
        await agent.run("Go", session="s", store=store)
    assert (await agent.session("s", store=store).resume()).status == "waiting"
    for _ in range(2):
        await Agent(model, name="desk", limits=Limits(steps=0)).run("Go", session="t", request_id="r", store=store)
        await Guard(store).call(refund, {"order": "private 4"}, scope="job", call_id="1")
    return agent


async def test_each_notable_event_is_one_line_with_ids_and_no_content(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "outlast"):
        await eventful_day(tmp_path)
    records = [record for record in caplog.records if hasattr(record, "outlast_event")]
    assert [(record.outlast_event, record.session_id[:5]) for record in records] == [
        ("recovery", "s"), ("doubt", "s"), ("model_retry", "s"), ("tool_exception", "s"), ("hold", "s"),
        ("stopped", "t"), ("recorded_answer", "t"), ("recorded_answer", "scope"),
    ]  # fmt: skip
    assert records[1].tool == "refund" and records[3].exc_info[0] is ToolError
    assert not any("private" in repr((record.getMessage(), vars(record))) for record in records)


async def test_metrics_reach_prometheus(tmp_path):
    def total(name, **labels):
        samples = (sample for metric in REGISTRY.collect() for sample in metric.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    provider = MeterProvider([PrometheusMetricReader()])
    otel.configure(meter_provider=provider)
    try:
        with Clock() as clock:
            agent = await eventful_day(tmp_path)
            clock.advance(timedelta(hours=1))
            async with Runner(agent, store=tmp_path):
                await until(lambda: total("outlast_pending"))
                assert total("outlast_pending", outlast_kind="unknown_outcome") == 1
                assert total("outlast_sessions", outlast_state="waiting") == 1
                assert 3600 <= total("outlast_pending_oldest_age_seconds") < 3900
        outcomes = {
            name: total("outlast_calls_total", outlast_outcome=name) for name in ("succeeded", "failed", "unknown")
        }
        assert outcomes == {"succeeded": 2, "failed": 1, "unknown": 1}
        assert [total("outlast_turns_total", outlast_status=name) for name in ("waiting", "stopped")] == [1, 1]
        assert total("gen_ai_client_token_usage_sum", gen_ai_token_type="input") == 40
        assert total("gen_ai_client_operation_duration_seconds_count", gen_ai_operation_name="execute_tool") == 4
        assert (total("outlast_model_retries_total"), total("outlast_model_dollars_total")) == (1, 1)
    finally:
        otel.configure()
        provider.shutdown()
