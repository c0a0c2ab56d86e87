"""Narrow scenarios. Each makes common a story that the broad themes tell only once in hundreds of seeds."""

from typing import NamedTuple

from tests.simulation.kinds import Kind
from tests.simulation.workflows import ask, pay, pay_two, sleep, wait_for_callback, wait_for_signal


class Focus(NamedTuple):
    kind: Kind
    """The one tool, which is also the body's step."""
    faults: dict
    """The chance of each. All others are off."""
    stages: tuple = ()
    """The body of the resumable tool, if there is one."""
    deploy: str | None = None
    """The change that every deploy makes."""
    actions: tuple = ()
    """The names of what callers do unprompted."""
    two_services: bool = False
    # `Scenario` explains the rest.
    freeing: float = 0.4
    impatience: float = 0
    undoing: float = 0
    calls_per_reply: tuple = (1, 1, 2, 3)
    talks: bool = False
    punctual: bool = True
    mortality: float = 0


_LOST = {"tool: unknown after its effect": 0.9}
_LOST_UNDOS = {"undo: unknown after its effect": 0.4}
_LOST_STEPS = {"tool: unknown after its effect": 0.3, "network: request lands late": 0.2, "tool: fails": 0.1}
_PAY, _CHARGE = Kind("pay"), Kind("charge", undoable=True)

FOCUSES = {
    "garbled errors": Focus(Kind("tip", fails_on=True), _LOST),
    "late requests": Focus(Kind("sell", "ask", verified=True, settle=1), {"network: request lands late": 0.8}),
    "slow tools": Focus(Kind("mail", "ask", verified=True, timeout=0.5), {"tool: slow": 0.6}),
    "hasty people": Focus(Kind("wire", "ask", timeout=0.5), {"tool: slow": 0.6, "person: answers early": 1}),
    "held calls": Focus(_PAY, _LOST, freeing=1, calls_per_reply=(2,)),
    "doubts between turns": Focus(_PAY, _LOST, actions=("run",), calls_per_reply=(1,)),
    "held approvals": Focus(Kind("refund", identity=("order",), approved_above=1), _LOST, freeing=1),
    "identities": Focus(Kind("gift", identity=("order", "cents")), _LOST),
    "namesakes": Focus(_PAY, _LOST, two_services=True),
    "retrying namesakes": Focus(Kind("put", "retry", honours_keys=True), _LOST, actions=("cancel",), two_services=True),
    "lost reads": Focus(Kind("look", read_only=True, timeout=0.5), {"tool: slow": 0.5}, actions=("cancel", "run")),
    "readers": Focus(Kind("refund", approved_above=0), {}, actions=("read",), punctual=False),
    "lists and power cuts": Focus(_PAY, {}, actions=("read", "read", "run"), mortality=0.5),
    "retries": Focus(Kind("put", "retry", honours_keys=True), {"tool: unknown after its effect": 0.5}),
    "mail and crashes": Focus(_PAY, {"disk: sync failed": 0.1}, actions=("send", "send", "resume"), mortality=0.9),
    "slow siblings": Focus(_PAY, {"tool: slow": 0.4}, calls_per_reply=(3,)),
    "renames": Focus(_PAY, _LOST, deploy="renames a tool"),
    "renames with no alias": Focus(_PAY, _LOST, deploy="renames a tool with no alias"),
    "new defaults": Focus(Kind("refund", approved_above=0), {}, deploy="changes a default"),
    "lost undos": Focus(_CHARGE, {"tool: fails": 0.3, "undo: unknown after its effect": 1}, (pay, pay), impatience=0.9),
    "partly done": Focus(Kind("charge"), {"tool: fails": 0.4}, (pay, pay)),
    "a person's undo": Focus(
        _CHARGE, _LOST_UNDOS, (pay, pay_two, ask), actions=("run", "rewind", "answer", "answer"), undoing=0.8
    ),
    "a person's undo, and crashes": Focus(
        _CHARGE, _LOST_STEPS, (pay, pay, sleep), actions=("run", "answer", "cancel"), undoing=0.8, mortality=0.6
    ),
    "bad deploys": Focus(_CHARGE, {}, (pay, ask, ask), deploy="breaks a body"),
    "callbacks": Focus(_PAY, {}, (wait_for_callback,) * 2),
    "sleeps": Focus(_PAY, {}, (sleep,), actions=("resume",)),
    "late signals": Focus(_PAY, {}, (wait_for_signal,), actions=("signal",), punctual=False, calls_per_reply=(1,)),
    "expiring approvals": Focus(
        Kind("refund", approved_above=0, approval_timeout=0.01), {}, talks=True, actions=("run",)
    ),
    "background tasks": Focus(Kind("pay", background=True), {"tool: slow": 0.3}),
}
