"""Outlast: LLM agents that outlive their process."""

from outlast import events, handles
from outlast.agent import Agent
from outlast.core.reconciliation import (
    SyntheticToolResult,
    ToolResult,
    build_synthetic_result,
    detect_unresolved_tool_calls,
)
from outlast.core.values import Happened, Limits, NotHappened, Pending, Result
from outlast.errors import (
    HandleError,
    JournalDamaged,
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
    StoreError,
    UsageError,
    WriterDisplaced,
)
from outlast.events import ReconciliationEvent
from outlast.journal import Store
from outlast.journal.recovery import RecoveryPlan, SessionRecovery, StaleSession
from outlast.messages import Attachment, ToolCall, Usage
from outlast.models import Model
from outlast.session import Session
from outlast.toolsets.tool import Tool, ToolContext, tool

__all__ = [
    "Agent", "Attachment", "HandleError", "Happened", "JournalDamaged", "JournalWriteError", "Limits", "MissingExtra",
    "Model", "ModelError", "NotHappened", "NotPending", "OutcomeUnknown", "OutlastError", "Pending",
    "ReconciliationEvent", "RecoveryPlan", "RequestConflict", "Result", "Session", "SessionBusy", "SessionEnded",
    "SessionExists", "SessionNotFound", "SessionRecovery", "StaleSession", "Store", "StoreError", "SyntheticToolResult",
    "Tool", "ToolCall", "ToolContext", "ToolResult", "Usage", "UsageError", "WriterDisplaced", "build_synthetic_result",
    "detect_unresolved_tool_calls", "events", "handles", "tool",
]  # fmt: skip
