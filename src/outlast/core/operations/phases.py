"""The phases of an operation, each with what only it has, and every move between them."""

from enum import StrEnum

from msgspec import Struct

from outlast import events as ev


class Inconsistent(ValueError):
    """An event cannot follow those before it."""


class Idle(Struct, frozen=True, tag="idle"):
    """Nothing runs and nothing is awaited, so the next move is the runtime's."""


class Waiting(Struct, frozen=True, tag="waiting"):
    wait: ev.CallWaiting


class Running(Struct, tag="running"):
    entries: int = 1
    """How often its function has been entered since the call last recorded anything."""


class Delegated(Struct, frozen=True, tag="delegated"):
    child: ev.ChildPrepared


class Closed(Struct, frozen=True, tag="closed"):
    """Its caller has been answered. The answer may be that the outcome is unknown."""

    result: ev.CallResult


Phase = Idle | Waiting | Running | Delegated | Closed
IDLE = Idle()


class Trigger(StrEnum):
    WAIT = "waits"
    EDIT = "gets other arguments"
    START = "starts"
    DELEGATE = "goes to a sub-agent"
    INTERRUPT = "falls into doubt"
    RESOLVE = "its doubt is resolved"
    CLOSE = "gets its result"


TRANSITIONS: dict[type[Phase], dict[Trigger, type[Phase]]] = {
    Idle: {
        Trigger.WAIT: Waiting,  # For an approval, for its own doubt, or behind a call that it may repeat.
        Trigger.EDIT: Idle,  # By a hook.
        Trigger.START: Running,
        Trigger.DELEGATE: Delegated,
        Trigger.CLOSE: Closed,  # It is refused, withdrawn, reported as unknown, or answered from an earlier call.
    },
    Waiting: {
        Trigger.WAIT: Waiting,  # One question is answered, and another follows.
        Trigger.EDIT: Idle,  # By the person who approves it.
        Trigger.START: Running,
        Trigger.DELEGATE: Delegated,
        Trigger.RESOLVE: Idle,
        Trigger.CLOSE: Closed,
    },
    Running: {
        Trigger.WAIT: Waiting,  # A resumable call suspends.
        Trigger.START: Running,  # What has no effect of its own starts again without a doubt.
        Trigger.INTERRUPT: Idle,
        Trigger.CLOSE: Closed,
    },
    Delegated: {Trigger.CLOSE: Closed},
    Closed: {},
}
