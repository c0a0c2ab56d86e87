"""OpenTelemetry metrics, under the GenAI conventions' names where those exist."""

import sys
from functools import lru_cache
from typing import Any

from outlast import events as ev
from outlast.core.state.session import State
from outlast.messages import Usage

provider: Any = None
"""In place of the global one."""
_SECONDS = [0.01 * 2**n for n in range(17)]
_TOKENS = [4**n for n in range(14)]


class Instruments:
    def __init__(self, provider: Any) -> None:
        meter = self.meter = provider.get_meter("outlast")
        self.turns = meter.create_counter("outlast.turns", "{turn}", "Runs of a turn, by how each ended")
        self.calls = meter.create_counter("outlast.calls", "{call}", "Calls, steps and undos, by outcome")
        self.retries = meter.create_counter("outlast.model.retries", "{request}", "Model requests that were sent again")
        self.dollars = meter.create_counter("outlast.model.dollars", "{USD}", "What model requests cost")
        self.duration = meter.create_histogram(
            "gen_ai.client.operation.duration",
            "s",
            "GenAI operation duration",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self.tokens = meter.create_histogram(
            "gen_ai.client.token.usage", "{token}", "Tokens in a request", explicit_bucket_boundaries_advisory=_TOKENS
        )

    def used(self, usage: Usage, attributes: dict[str, Any]) -> None:
        for kind, count in ("input", usage.input_tokens), ("output", usage.output_tokens):
            self.tokens.record(count, attributes | {"gen_ai.token.type": kind})
        if usage.dollars:
            self.dollars.add(usage.dollars, attributes)

    def observe(self, event: ev.Event, state: State) -> None:
        """For an event that has just become durable."""
        if isinstance(event, ev.Doubted):
            outcome = "unknown"
        elif isinstance(event, ev.CallResult) and event.outcome != "unknown":
            outcome = event.outcome or ("repeat" if event.repeats else "failed" if event.is_error else "succeeded")
        else:
            return
        self.calls.add(
            1, {"gen_ai.agent.name": state.start.agent, "gen_ai.tool.name": event.tool, "outlast.outcome": outcome}
        )


_made = lru_cache(4)(Instruments)


def instruments() -> Instruments | None:
    """None unless the program has set a provider. This does not import OpenTelemetry to find out."""
    chosen = provider
    if chosen is None and (find := getattr(sys.modules.get("opentelemetry.metrics"), "get_meter_provider", None)):
        chosen = None if type(found := find()).__name__ == "_ProxyMeterProvider" else found
    return None if chosen is None else _made(chosen)
