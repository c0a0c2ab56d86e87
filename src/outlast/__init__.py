"""Outlast: LLM agents that outlive their process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outlast import events, handles
    from outlast.agent import Agent
    from outlast.core.ledger.caps import Cap
    from outlast.core.ledger.effects import Effect
    from outlast.core.operations.reconciliation import (
        SyntheticToolResult,
        ToolResult,
        build_synthetic_result,
        detect_unresolved_tool_calls,
    )
    from outlast.core.tree.notifications import Notification
    from outlast.core.values import Happened, Limits, NotHappened, Pending, Result
    from outlast.errors import (
        CallRefused,
        HandleError,
        HookFailed,
        JournalDamaged,
        JournalTooNew,
        JournalWriteError,
        MissingExtra,
        ModelError,
        NotPending,
        OutcomeUnknown,
        OutlastError,
        RequestConflict,
        SessionBusy,
        SessionEnded,
        SessionExists,
        SessionNotFound,
        StepFailed,
        StoreError,
        ToolError,
        UsageError,
        WaitExpired,
        WriterDisplaced,
    )
    from outlast.events import ReconciliationEvent
    from outlast.guard import Guard, Held, current_key
    from outlast.journal import Store, sessions
    from outlast.journal.recovery import RecoveryPlan, SessionRecovery, StaleSession
    from outlast.messages import Attachment, ToolCall, Usage
    from outlast.models import Model, Prices
    from outlast.reports.effects import effects
    from outlast.reports.waits import Wait
    from outlast.runner import Runner
    from outlast.runtime.schedules import Schedule
    from outlast.service.webhooks import Webhook
    from outlast.session import Session, complete
    from outlast.toolsets.context import Callback, ToolContext
    from outlast.toolsets.hooks import Hooks, Refuse, Replace
    from outlast.toolsets.tool import Tool, tool

__all__ = [
    "Agent",
    "Attachment",
    "CallRefused",
    "Callback",
    "Cap",
    "Effect",
    "Guard",
    "HandleError",
    "Happened",
    "Held",
    "HookFailed",
    "Hooks",
    "JournalDamaged",
    "JournalTooNew",
    "JournalWriteError",
    "Limits",
    "MissingExtra",
    "Model",
    "ModelError",
    "NotHappened",
    "NotPending",
    "Notification",
    "OutcomeUnknown",
    "OutlastError",
    "Pending",
    "Prices",
    "ReconciliationEvent",
    "RecoveryPlan",
    "Refuse",
    "Replace",
    "RequestConflict",
    "Result",
    "Runner",
    "Schedule",
    "Session",
    "SessionBusy",
    "SessionEnded",
    "SessionExists",
    "SessionNotFound",
    "SessionRecovery",
    "StaleSession",
    "StepFailed",
    "Store",
    "StoreError",
    "SyntheticToolResult",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "Usage",
    "UsageError",
    "Wait",
    "WaitExpired",
    "Webhook",
    "WriterDisplaced",
    "build_synthetic_result",
    "complete",
    "current_key",
    "detect_unresolved_tool_calls",
    "effects",
    "events",
    "handles",
    "sessions",
    "tool",
]  # fmt: skip

# These modules are loaded when a public name is first used, so that a command which needs none starts at once.
_MODULES = """agent core.ledger.caps core.tree.notifications core.operations.reconciliation core.values errors
    events guard journal journal.recovery messages models reports.effects reports.waits runner runtime.schedules
    service.webhooks session toolsets.context toolsets.hooks toolsets.tool"""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        try:
            return import_module(f"outlast.{name}")
        except ModuleNotFoundError as error:
            if error.name != f"outlast.{name}":
                raise
        if name not in __all__:
            raise AttributeError(f"module 'outlast' has no attribute {name!r}")
        for module in _MODULES.split():
            names = vars(import_module(f"outlast.{module}"))
            globals().update({each: names[each] for each in names.keys() & __all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__all__, *globals()})
