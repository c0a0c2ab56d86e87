"""A guard as Outlast's own plug-ins and proxy use it. Nothing here is part of the public API."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from outlast.core.operations.doubts import refusal
from outlast.core.operations.outcome import Unknown
from outlast.core.values import Happened, NotHappened, Pending
from outlast.errors import NotPending, UsageError
from outlast.guard import dangling
from outlast.guard.calls import Guard
from outlast.runtime.event_loops import run as blocking
from outlast.runtime.guarded.caller import GuardedCaller
from outlast.runtime.guarded.requests import Held, HostCall, RecordedResult, checked_ids, checked_options, stored_result
from outlast.runtime.guarded.scopes import calls_of
from outlast.runtime.operations.attempt import Conventions
from outlast.runtime.sessions.tree import TreeWriter
from outlast.toolsets import outcomes
from outlast.toolsets.tool import ToolOptions, named_arguments

__all__ = ["Host", "HostCall", "RecordedResult", "blocking"]
_MORE_ARGUMENTS = ("additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf")
"""A schema with one of these keywords may take arguments that its `properties` do not list."""


class Host(GuardedCaller):
    """`Conventions` explains the last four parameters."""

    def __init__(
        self,
        guard: Guard | None = None,
        tools: Mapping[str, ToolOptions] | None = None,
        *,
        passes: Sequence[type[BaseException]] = (),
        encode: Callable[[Any], Any] = lambda value: value,
        error_of: Callable[[Any], BaseException | None] = lambda _: None,
        errors: outcomes.HostErrors = outcomes.NO_HOST,
    ) -> None:
        if not isinstance(guard, Guard | None):
            raise UsageError(f"guard is a Guard, or None for the default store, not {type(guard).__name__}.")
        self.guard = guard or Guard()
        own = self.guard._caller
        merged = {name: own.options.get(name, {}) | options for name, options in checked_options(tools).items()}
        stored = partial(stored_result, encode=encode)
        conventions = Conventions(stored, tuple(passes), error_of, hands_work_on=True, errors=errors)
        self._errors = errors
        super().__init__(own.scopes, {**own.options, **merged}, own.deps, conventions)
        self._own_names = set(merged)

    def check_names(self, names: Iterable[str] = ()) -> None:
        """Refuse an entry of the plug-in's `tools` that is neither among these, nor among the `known_names`.

        The guard's own entries may be for another agent that shares it, so only a near miss of those is refused.
        """
        self.known_names.update(names)
        if missing := self._own_names - self.known_names:
            raise UsageError(
                f"tools= names {min(missing)!r}, but the tools are: {', '.join(sorted(self.known_names)) or 'none'}. "
                "Correct the name. If that tool is not always there, give its options to the Guard instead."
            )

    def check_arguments(self, name: str, schema: Callable[[], Mapping[str, Any]]) -> None:
        """Refuse options that name an argument which the host's tool does not take. `schema` gives its JSON Schema."""
        if not (named := named_arguments(self.options.get(name, {}))):
            return
        found = schema()
        if any(found.get(keyword) for keyword in _MORE_ARGUMENTS):
            return
        taken = found.get("properties") or {}
        if missing := [each for each in named if each not in taken]:
            raise UsageError(
                f"The options of the tool {name!r} name the argument {missing[0]!r}, "
                f"but its arguments are: {', '.join(taken) or 'none'}."
            )

    def identity_of(self, call: HostCall) -> Sequence[str] | None:
        return self._tool_of(call).identity

    def leaves_doubt(self, call: HostCall, error: BaseException) -> bool:
        return isinstance(outcomes.raised(error, self._tool_of(call), self._errors), Unknown)

    async def check(self, call: HostCall) -> Pending | None:
        """What `run` would be held for now. The hold is recorded, so that it can be answered."""
        invocation, _ = self._invocation(call)
        try:
            await invocation.advance(only_check=True)
        except Held as held:
            return held.pending
        return None

    async def answer(
        self, scope: str, pending_id: str, answer: bool | Happened | NotHappened, reason: str | None = None
    ) -> bool:
        """Approve, deny or resolve. False if it is no longer pending, as when it was answered through Outlast."""
        session = self.guard.session(scope)
        try:
            if isinstance(answer, bool):
                await (session.approve(pending_id) if answer else session.deny(pending_id, reason))
            else:
                await session.resolve(pending_id, answer)
        except NotPending:
            return False
        return True

    async def reject(self, scope: str, call_id: str, pending_id: str, reason: str) -> None:
        """Deny a call that the host has itself answered, and end it, so that the denial refuses no later call."""

        def end(tree: TreeWriter) -> None:
            for operation in calls_of(tree.state).denied(call_id):
                tree.root.record(refusal(operation, f"A person denied this call, so it was not run. {reason}"))

        await self.answer(scope, pending_id, False, reason)
        if await self.scopes[scope].read(lambda tree_state: bool(calls_of(tree_state).denied(call_id))):
            await self.scopes[scope].write(end)

    async def mark_seen(self, scope: str, seen: Sequence[str]) -> None:
        """Record which results the host's history shows, before it can be trimmed."""
        journal, ids = self.scopes[scope], checked_ids(seen)
        if await journal.read(lambda tree_state: bool(calls_of(tree_state).newly_seen(ids))):
            await journal.write(lambda tree: tree.record(tree.root, calls_of(tree.state).newly_seen(ids)))

    async def recorded(self, scope: str, call_id: str, tool: str, seen: Sequence[str] = ()) -> RecordedResult:
        """For a call that has no result in the host's history: the recorded one, or an honest synthetic one."""
        return await dangling.recorded(self.scopes[scope], call_id, tool, checked_ids(seen))
