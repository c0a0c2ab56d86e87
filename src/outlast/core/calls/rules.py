"""What a decision may know of a tool."""

from typing import Literal, Protocol

from outlast import events as ev


class Rules(Protocol):
    """What a decision may know of a tool: its options, and none of its code."""

    name: str
    kind: Literal["function", "delegation", "builtin"]
    if_interrupted: ev.Policy
    identity: tuple[str, ...] | None
    folder: str | None
    read_only: bool
    resumable: bool
    background: bool
    settle: float
    approval_timeout: float | None
    once: float | bool | None

    @property
    def names(self) -> tuple[str, ...]: ...

    @property
    def verifiable(self) -> bool: ...

    @property
    def undoable(self) -> bool: ...

    @property
    def may_need_approval(self) -> bool: ...
