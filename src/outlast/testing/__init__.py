"""For testing agents without a provider."""

from outlast.messages import ToolCall
from outlast.testing.scripted import ScriptedModel

__all__ = ["ScriptedModel", "ToolCall"]
