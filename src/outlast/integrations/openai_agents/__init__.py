"""The guard for the OpenAI Agents SDK."""

from outlast.integrations.versions import cannot_import

try:
    from outlast.integrations.openai_agents.agent import guard_agent
except ImportError as error:
    raise cannot_import("openai-agents", "openai-agents", error) from error

__all__ = ["guard_agent"]
