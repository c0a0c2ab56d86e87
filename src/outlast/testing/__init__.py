"""Test an agent without a model provider, and check that it survives crashes."""

from outlast.messages import ToolCall
from outlast.testing.clocks import Clock
from outlast.testing.crashes import CrashTestFailed, Trial, crash_test, crash_test_async
from outlast.testing.scripted import ScriptedModel, replay

__all__ = ["Clock", "CrashTestFailed", "ScriptedModel", "ToolCall", "Trial", "crash_test", "crash_test_async", "replay"]
