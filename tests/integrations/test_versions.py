"""A release of a host in which a private name has changed is refused when the plug-in is made."""

import agents
import pydantic_ai
import pytest
from langgraph._internal import _constants

from outlast import UsageError
from outlast.integrations import pydantic_ai as pydantic_plug_in
from outlast.integrations.langchain import GuardMiddleware
from outlast.integrations.langchain import internals as langchain_internals
from outlast.integrations.openai_agents import guard_agent
from outlast.integrations.openai_agents import internals as agents_internals


@pytest.fixture(autouse=True)
def unchecked():
    for check in (langchain_internals.check, agents_internals.check, pydantic_plug_in._check_internals):
        check.cache_clear()


def never_set(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, property(lambda self: None, lambda self, value: None), raising=False)


@pytest.mark.parametrize(
    ("owner", "name", "named"),
    [
        (agents.Handoff, "_agent_ref", "_agent_ref"),
        (agents.FunctionTool, "_agent_instance", "_agent_instance"),
        (agents.FunctionTool, "_failure_error_function", "failure_error_function"),
    ],
)
def test_the_agents_sdk(monkeypatch, owner, name, named):
    never_set(monkeypatch, owner, name)
    with pytest.raises(UsageError, match=rf"does not work with openai-agents \d.*{named}"):
        guard_agent(agents.Agent("clerk"))


@pytest.mark.parametrize("key", ["CHECKPOINTER", "DURABILITY", "RESUME_MAP", "SCRATCHPAD"])
def test_langgraph(monkeypatch, key):
    monkeypatch.setattr(_constants, f"CONFIG_KEY_{key}", "renamed")
    with pytest.raises(UsageError, match=rf"does not work with langgraph \d.*{key.lower()}"):
        GuardMiddleware()


def test_pydantic_ai(monkeypatch):
    never_set(monkeypatch, pydantic_ai.toolsets.function.FunctionToolsetTool, "call_func")
    with pytest.raises(UsageError, match=r"does not work with pydantic-ai-slim \d.*call_func"):
        pydantic_plug_in.GuardCapability()
