"""The guard: Outlast's guarantee for tool calls that another framework, or a loop of your own, makes."""

from outlast.guard.calls import Guard, current_key
from outlast.runtime.guarded.requests import Held

__all__ = ["Guard", "Held", "current_key"]
