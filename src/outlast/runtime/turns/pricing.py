"""Putting a price on usage before it is recorded, so that reading a journal needs no price list."""

from functools import partial

from msgspec.structs import replace

from outlast.errors import UsageError
from outlast.messages import NO_USAGE, Usage
from outlast.models.base import Model
from outlast.models.prices import Prices, checked_prices, listed_dollars
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.definition import AgentDefinition
from outlast.runtime.jobs import Job


class Pricing:
    def __init__(self, run: AgentRun) -> None:
        self._run, self._is_limited = run, _is_limited(run)
        self.is_on = self._is_limited or any(map(_declared, run.agent.models))
        self.ready = not self.is_on

    async def prepare(self) -> bool:
        """Check, before anything is spent, that each price that is needed is known. False if the turn was paused.

        The price list takes seconds to load, so this runs in a thread.
        """
        run = self._run
        models = _models_below(run.agent) if self._is_limited else list(run.agent.models)
        if unpriced := [model for model in models if not isinstance(_declared(model), Prices)]:
            job = Job(partial(self._require_listed, unpriced), is_async=False)
            if not await run.watch(job, lambda: run.paused):
                return False
            job.future.result()
        self.ready = True
        return True

    def _require_listed(self, models: list[Model]) -> None:
        for model in models:
            if not self._is_limited and not _declared(model):
                continue
            if model.prices is False or listed_dollars(model.name, NO_USAGE) is None:
                raise UsageError(
                    f"No price is known for {model.name}, so its cost in dollars cannot be counted. Give the model "
                    "prices={'input': ..., 'output': ...}, in dollars for a million tokens."
                )

    def priced(self, usage: Usage, model: Model, author: str | None) -> Usage:
        """`author` names the model that really answered, which differs from `model` behind a wrapper."""
        prices = _declared(model)
        if usage.dollars is not None or not (self._is_limited or prices):
            return usage
        if isinstance(prices, Prices):
            return replace(usage, dollars=prices.dollars(usage))
        dollars = listed_dollars(author or model.name, usage)
        return replace(usage, dollars=listed_dollars(model.name, usage) if dollars is None else dollars)


def _declared(model: Model) -> Prices | bool | None:
    try:
        return checked_prices(model.prices)
    except UsageError:
        return None  # A user's class may have an attribute of this name for a purpose of its own.


def _is_limited(run: AgentRun | None) -> bool:
    return run is not None and (run.agent.limits.dollars is not None or _is_limited(run.parent))


def _models_below(agent: AgentDefinition) -> list[Model]:
    agents = [agent]
    for found in agents:
        agents += [child for child in found.subagents if child not in agents]  # An agent may be its own sub-agent.
    return [model for found in agents for model in found.models]
