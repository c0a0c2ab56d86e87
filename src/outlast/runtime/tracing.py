"""OpenTelemetry spans and their metrics. A span covers work done now, so a resume repeats none."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from outlast.core.operations.operation import Operation
from outlast.core.operations.outcome import AttemptOutcome, Failed, KnownOutcome, Unknown
from outlast.core.steps.waits import expired
from outlast.core.text import as_json
from outlast.core.tokens import mask
from outlast.messages import AssistantMessage, Call, Message, Reply, Text, ToolCall, ToolMessage, Usage, text_of
from outlast.models import Model, Request
from outlast.runtime import metrics
from outlast.runtime.agent_run import AgentRun

_FEW_VALUES = (
    "gen_ai.operation.name",
    "gen_ai.provider.name",
    "gen_ai.request.model",
    "gen_ai.agent.name",
    "gen_ai.tool.name",
)
"""The attributes of a span that its metrics have too."""
_FINISH_REASONS = {"end": "stop", "tool_use": "tool_call", "truncated": "length", "refused": "content_filter"}


@dataclass
class TracingSettings:
    provider: Any = None
    capture_content: bool | None = None


settings = TracingSettings()


class Span:
    def __init__(self, span: Any, attributes: dict[str, Any]) -> None:
        self._span, self.instruments = span, metrics.instruments()
        self.labels = {name: attributes[name] for name in _FEW_VALUES if name in attributes}
        asked = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "").lower()
        by_variable = asked in ("true", "span_only", "span_and_event")
        self._content = by_variable if settings.capture_content is None else settings.capture_content

    @property
    def reference(self) -> str | None:
        """A W3C `traceparent`, for the journal."""
        context = self._span.get_span_context()
        return (
            f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}" if context.is_valid else None
        )

    def fail(self, kind: str) -> None:
        from opentelemetry.trace import StatusCode

        # No message: an error's text may quote content.
        self._span.set_attribute("error.type", kind)
        self.labels["error.type"] = kind
        self._span.set_status(StatusCode.ERROR)

    def replied(self, request: Request, reply: Reply) -> None:
        calls = any(isinstance(part, ToolCall) for part in reply.parts) and reply.stop == "end"
        reason = "tool_call" if calls else _FINISH_REASONS.get(reply.stop, reply.stop)
        self._span.set_attributes({"gen_ai.response.finish_reasons": [reason]})
        self.billed(reply.usage)
        if self._content:
            output = {"role": "assistant", "parts": _parts(reply.parts), "finish_reason": reason}
            self._span.set_attributes(
                {
                    "gen_ai.system_instructions": as_json([{"type": "text", "content": request.instructions}]),
                    "gen_ai.input.messages": as_json([_message(message) for message in request.messages]),
                    "gen_ai.output.messages": as_json([output]),
                }
            )

    def billed(self, usage: Usage) -> None:
        self._span.set_attributes(_usage(usage))
        if self.instruments:
            self.instruments.used(usage, self.labels)

    def returned(self, operation: Operation, outcome: AttemptOutcome | None) -> None:
        """None means that a resumable call has suspended."""
        if isinstance(outcome, Unknown | Failed):
            self.fail("outcome_unknown" if isinstance(outcome, Unknown) else "tool_error")
        if self._content:
            self._span.set_attribute("gen_ai.tool.call.arguments", mask(as_json(operation.arguments)))
            if isinstance(outcome, KnownOutcome):
                self._span.set_attribute("gen_ai.tool.call.result", mask(text_of(outcome.content)))

    def ended(self, state: str) -> None:
        self._span.set_attribute("outlast.state", state)
        if self.instruments:
            self.instruments.turns.add(
                1, {"gen_ai.agent.name": self.labels["gen_ai.agent.name"], "outlast.status": state}
            )


_NO_SPAN = nullcontext()


def _provider() -> Any:
    # A program that has not imported OpenTelemetry has no provider, and should not pay to find that out.
    # Another thread may be halfway through importing it, and then no provider has been set yet.
    find = getattr(sys.modules.get("opentelemetry.trace"), "get_tracer_provider", None)
    if settings.provider is None and find:
        return None if type(provider := find()).__name__ == "ProxyTracerProvider" else provider
    return settings.provider


def turn(run: AgentRun, earlier: str | None = None) -> AbstractContextManager[Span | None]:
    if not (_provider() or metrics.instruments()):
        return _NO_SPAN
    attributes = {"gen_ai.agent.name": run.agent.name, **_model(run.agent.model)}
    return _span(run.journal.id, "invoke_agent", run.agent.name, attributes, earlier)


def model_call(run: AgentRun, model: Model, request: Request) -> AbstractContextManager[Span | None]:
    if not (_provider() or metrics.instruments()):
        return _NO_SPAN
    attributes = _model(model) | {"gen_ai.request.stream": True, "outlast.purpose": request.purpose}
    attributes["gen_ai.output.type"] = "json" if request.output_schema else "text"
    return _span(run.journal.id, "chat", str(attributes["gen_ai.request.model"]), attributes)


def tool_call(session_id: str, operation: Operation, call_id: str | None = None) -> AbstractContextManager[Span | None]:
    if not (_provider() or metrics.instruments()):
        return _NO_SPAN
    attributes = {
        "gen_ai.tool.name": operation.tool,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call_id or (operation.call.label if operation.call else operation.id),
        "outlast.attempt": operation.attempt,
    }
    if operation.parent:
        attributes |= {"outlast.operation": operation.kind, "outlast.step": operation.name}
    return _span(session_id, "execute_tool", operation.tool, attributes)


def wait_ended(run: AgentRun, wait: Operation) -> None:
    """No process lives through a wait, so its span marks the end, and says how long the wait was."""
    if not _provider() or not wait.result or not wait.proposal:
        return
    attributes = {
        "outlast.operation": wait.kind,
        "outlast.step": wait.name,
        "outlast.waited_seconds": (wait.result.ts - wait.proposal.ts).total_seconds(),
    }
    with _span(run.journal.id, "wait", wait.name.partition("#")[0], attributes) as span:
        if wait.result.is_error:
            span.fail("expired" if expired(wait.result) else "callback_error")


@contextmanager
def _span(
    session_id: str, operation: str, subject: str, attributes: dict[str, Any], earlier: str | None = None
) -> Iterator[Span]:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    before = TraceContextTextMapPropagator().extract({"traceparent": earlier}) if earlier else None
    attributes = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": session_id, **attributes}
    with trace.get_tracer("outlast", tracer_provider=_provider()).start_as_current_span(
        f"{operation} {subject}",
        kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
        attributes=attributes,
        links=[trace.Link(trace.get_current_span(before).get_span_context())] if before else [],
        record_exception=False,
        set_status_on_exception=False,
    ) as started:
        span, began = Span(started, attributes), time.perf_counter()
        try:
            yield span
        except Exception as error:
            span.fail(type(error).__name__)
            raise
        finally:
            if span.instruments and operation != "wait":
                span.instruments.duration.record(time.perf_counter() - began, span.labels)


def _model(model: Model) -> dict[str, Any]:
    protocol, _, name = model.name.partition(":")
    return {"gen_ai.provider.name": protocol.removesuffix("-chat"), "gen_ai.request.model": name or protocol}


def _usage(usage: Usage) -> dict[str, float]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        # The conventions' earlier name for it, which dashboards may still query.
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        **({} if usage.dollars is None else {"outlast.usage.dollars": usage.dollars}),
    }


def _message(message: Message) -> dict[str, Any]:
    if isinstance(message, AssistantMessage):
        return {"role": "assistant", "parts": _parts(message.parts)}
    if isinstance(message, ToolMessage):
        part = {"type": "tool_call_response", "id": message.label, "response": text_of(message.content)}
        return {"role": "tool", "parts": [part]}
    return {"role": "user", "parts": [{"type": "text", "content": text_of(message.content)}]}


def _parts(parts: Sequence[object]) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for part in parts:
        if isinstance(part, Text):
            found.append({"type": "text", "content": part.text})
        elif isinstance(part, Call | ToolCall):
            id = part.label if isinstance(part, Call) else part.id
            found.append({"type": "tool_call", "id": id, "name": part.name, "arguments": part.arguments})
    return found
