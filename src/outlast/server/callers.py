"""Who makes a request, and which sessions they may reach."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool

from outlast.errors import SessionNotFound, UsageError
from outlast.journal import SessionQuery, Store, Summary
from outlast.runtime.sessions.tenancy import checked_context
from outlast.toolsets.values import checked_name

_SCOPE_KEY = "outlast.access"


@dataclass(frozen=True)
class Caller:
    """Who makes a request, as the `identify` function of `create_app` says.

    Args:
        name: It owns the sessions that this caller makes, and is recorded as the `by` of their decisions. So it
            must be unique and must not change, like a user's id. A request that gives another `by` gets 403.
        context: It is recorded with each session that this caller makes. A request that gives its own gets 403.
        operator: Whether the caller sees every session, and may approve, deny, resolve, signal and delete.
    """

    name: str
    context: Mapping[str, Any] | None = None
    operator: bool = False

    def __post_init__(self) -> None:
        checked_name(self.name, "a caller")
        if self.context is not None:
            object.__setattr__(self, "context", checked_context(self.context))
        if not isinstance(self.operator, bool):  # The text "false" from a header would count as true.
            raise UsageError(f"Caller.operator is True or False, not {self.operator!r}.")


@dataclass(frozen=True)
class Access:
    """What one request may do. A server without `identify` has no callers, and all whom it admits are operators."""

    store: Store
    caller: Caller | None = None

    @property
    def operator(self) -> bool:
        return self.caller is None or self.caller.operator

    def sees(self, summary: Summary) -> bool:
        """A sub-agent's session records the creator of its root."""
        return self.operator or self.made(summary)

    def made(self, summary: Summary) -> bool:
        return self.caller is not None and summary.created_by == self.caller.name

    def require_operator(self) -> None:
        if not self.operator:
            raise HTTPException(403, "Only an operator may do this.")

    async def look_up(self, id: str) -> Summary | None:
        """Another caller's session looks exactly like one that does not exist."""
        summary = await self.store.summary(id)
        return summary if summary and self.sees(summary) else None

    async def find(self, id: str, *, as_operator: bool = False) -> Summary:
        if (summary := await self.look_up(id)) is None:
            raise SessionNotFound(f"There is no session {id}.")
        if as_operator:
            self.require_operator()
        return summary

    def query(self, **filters: Any) -> SessionQuery:
        """For the root sessions that the caller sees, in order of id."""
        creator = self.caller.name if self.caller and not self.operator else None
        return SessionQuery(created_by=creator, order="id", **filters)

    def by(self, claimed: str | None = None) -> str | None:
        """The name to record with a decision."""
        if self.caller and claimed not in (None, self.caller.name):
            raise HTTPException(403, "This server records the caller's own name. Leave out `by`.")
        return self.caller.name if self.caller else claimed

    def context(self, claimed: dict[str, Any] | None = None) -> Mapping[str, Any] | None:
        """The context to record with a session."""
        if self.caller and claimed is not None:
            raise HTTPException(403, "This server takes the context from the caller's sign-in. Leave out `context`.")
        return self.caller.context if self.caller else claimed


def admitting(store: Store, identify: Callable[..., Any] | None) -> Callable[..., Any]:
    """The dependency that settles a request's `Access`. Every route that asks for one must stand behind it."""

    async def admit_operator(request: Request) -> None:
        request.scope[_SCOPE_KEY] = Access(store)

    if identify is None:
        return admit_operator

    async def admit(request: Request, caller: Annotated[Any, Depends(_as_dependency(identify))]) -> None:
        if caller is None:
            raise HTTPException(401, "Sign in first.")
        if not isinstance(caller, Caller):
            raise TypeError(f"identify must return a Caller or None, not {type(caller).__name__}.")
        request.scope[_SCOPE_KEY] = Access(store, caller)

    return admit


def _as_dependency(identify: Callable[..., Any]) -> Callable[..., Any]:
    """FastAPI would take the bare parameter of `lambda request: ...` from the query string."""
    match list(inspect.signature(identify).parameters.values()):
        case [only] if only.annotation is only.empty and only.default is only.empty:

            async def with_request(request: Request) -> Any:
                caller = await run_in_threadpool(identify, request)
                return await caller if inspect.isawaitable(caller) else caller

            return with_request
    return identify


def is_operator(scope: Mapping[str, Any]) -> bool:
    """Whether the request has been admitted as an operator's."""
    return _SCOPE_KEY in scope and scope[_SCOPE_KEY].operator


async def _access(request: Request) -> Access:
    access: Access = request.scope[_SCOPE_KEY]
    return access


Admitted = Annotated[Access, Depends(_access)]


async def operators_only(access: Admitted) -> None:
    access.require_operator()
