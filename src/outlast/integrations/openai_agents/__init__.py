"""The guard for the OpenAI Agents SDK."""

from outlast.errors import MissingExtra

try:
    from outlast.integrations.openai_agents.agent import guard_agent
except ImportError as error:
    raise MissingExtra("openai-agents") from error

__all__ = ["guard_agent"]
