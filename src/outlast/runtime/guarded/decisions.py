"""Deciding about one request of a host, as the scope's writer. The operation table and the gate do the judging."""

import logging
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from outlast import events as ev
from outlast.core import ids
from outlast.core.calls import actions, claiming
from outlast.core.calls.facts import AskLedger, CheckApproval, LoadDoubt, Pause, Recall, ResolveElsewhere, Run, Verify
from outlast.core.calls.repeats import EarlierCall
from outlast.core.equality import fingerprint
from outlast.core.operations.doubts import closing_result, doubt_id, refusal
from outlast.core.operations.operation import Operation
from outlast.core.operations.outcome import AttemptOutcome, Unknown
from outlast.core.state.guarded import GuardedCall, GuardedCalls, replay_key
from outlast.core.state.matches import match_keys
from outlast.core.steps import waits
from outlast.core.tree import pending
from outlast.core.values import Pending
from outlast.messages import text_of
from outlast.runtime import clock, logs
from outlast.runtime.claimants import claimant
from outlast.runtime.guarded.repeats import ScopeRepeatFinder
from outlast.runtime.guarded.requests import HostCall, RecordedResult
from outlast.runtime.guarded.scopes import calls_of
from outlast.runtime.operations import late_results
from outlast.runtime.operations.attempt import Attempt
from outlast.runtime.operations.engine import CallEngine
from outlast.runtime.sessions import processes
from outlast.runtime.sessions.tree import TreeWriter
from outlast.toolsets.tool import AnyTool, approvers


class ReturnRecorded(NamedTuple):
    """Return the result that has this `seq`."""

    seq: int


class FinishedElsewhere(NamedTuple):
    """Another caller has finished this operation. Its result is in the journal after this offset."""

    id: str
    offset: int


class WaitFor(NamedTuple):
    """Decide again when this operation is no longer under way."""

    id: str


class CheckProcess(NamedTuple):
    """Ask the store whether this process lives, and decide again."""

    process: str


class Start(NamedTuple):
    """Call the handler. The start is on record."""

    event: ev.CallStarted
    key: str
    resumes: bool
    """Whether its host has paused an earlier attempt, which this one goes on from."""


class Concluded:
    """The last attempt's own result or exception is the answer, or a check has found that no person is needed."""


Decision = (
    RecordedResult | Pending | ReturnRecorded | FinishedElsewhere | WaitFor | Start | Concluded
    | CheckProcess | Verify | Recall | LoadDoubt | ResolveElsewhere | Pause | CheckApproval
)  # fmt: skip


class Decider:
    """`around` names the guarded calls whose handlers have made this one. It waits for none of them."""

    def __init__(self, engine: CallEngine, request: HostCall, tool: AnyTool, around: tuple[str, ...]) -> None:
        self._request, self._tool, self.finder = request, tool, ScopeRepeatFinder(request, tool, around)
        self._given, self._shown = dict(request.arguments), self.finder.history
        self._engine, self.facts = engine, engine.facts
        self.facts.verifier = self._verifier
        self.operation: Operation | None = None
        self.result: ev.CallResult | None = None
        """The last one that this caller has recorded."""
        self.given_again: str | None = None
        """The call whose recorded result or notice it has marked as seen by this process."""
        self._offset, self._process = 0, ""

    def _verifier(self, doubt: ev.Doubted) -> AnyTool | None:
        return self._tool if self._tool.verifiable and doubt.tool in self._tool.names else None

    @property
    def _attending(self) -> bool:
        return self.operation is not None and processes.current.attended.get(self.operation.id) is self

    def leave(self) -> None:
        """From now on, an operation that this caller has left under way counts as abandoned."""
        if self.operation and self._attending:
            del processes.current.attended[self.operation.id]

    # Finding the operation

    def _find(self, tree: TreeWriter) -> GuardedCall | Decision:
        calls, request = calls_of(tree.state), self._request
        if (known := self.operation) and known.id in tree.root.state.open:
            return calls.calls[known.id]
        if known:
            self.leave()
            self.operation = None
            return FinishedElsewhere(known.id, self._offset)
        if request.seen:
            tree.record(tree.root, calls.newly_seen(request.seen))
        if request.call_id and request.call_id not in self._shown:
            for name in self._tool.names:
                if seq := calls.replays.get(replay_key(request.call_id, request.reply, name, self._given)):
                    kept = (id for id, each in calls.calls.items() if each.is_undelivered and self._is_equal(each))
                    tree.record(tree.root, [ev.Seen(id) for id in kept])
                    self._note_delivery(tree, name, seq)
                    return ReturnRecorded(seq)
        call = self._same_call(calls) or self._propose(tree)
        claim = self._claim(call)
        if (claim.call_id, claim.reply, claim.shown) not in [(c.call_id, c.reply, c.shown) for c in call.claims]:
            tree.root.record(claim)
        self.operation, self._offset = call.operation, tree.root.size
        return call

    def _note_delivery(self, tree: TreeWriter, name: str, result: int) -> None:
        success = tree.state.newest_success(match_keys((name,), fingerprint(self._given), None))
        if success is None or (delivery := calls_of(tree.state).deliveries.get(success.call)) is None:
            return
        if result in (success.result, delivery.seq) and delivery.process not in (None, self._process):
            self.given_again = tree.root.record(ev.Seen(success.call, self._process)).call

    def _same_call(self, calls: GuardedCalls) -> GuardedCall | None:
        """An open call with equal arguments is this call, whatever id the host gives it now."""
        equal = [
            call
            for call in calls.calls.values()
            if call.operation.proposal
            and call.operation.result is None
            and self._is_equal(call)
            and not (self.finder.is_known(call) or self.finder.is_sibling(call))
            and not (self._tool.read_only and call.operation.under_way)
        ]
        named = (call for call in equal if any(claim.call_id == self._request.call_id for claim in call.claims))
        return next(named, equal[0] if equal else None)

    def _is_equal(self, call: GuardedCall) -> bool:
        return call.operation.tool in self._tool.names and call.asked == self._given

    def _propose(self, tree: TreeWriter) -> GuardedCall:
        state, name = tree.root.state, self._tool.name
        id = ids.call_id(state.start.nonce, state.seq + 1, 0, (name, self._given))
        tree.root.record(ev.Proposed(id, "guarded", name, self._given, as_of=state.seq))
        return calls_of(tree.state).calls[id]

    def _claim(self, call: GuardedCall, repeated: str | None = None) -> ev.Claimed:
        request = self._request
        shown = None if request.seen is None or request.call_id is None else self._shown[request.call_id]
        return ev.Claimed(call.operation.id, request.call_id, request.reply, shown, repeated)

    # Deciding

    async def decide(self, tree: TreeWriter, process: str, only_check: bool = False) -> Decision:
        """Record what needs no user code, and say what the caller must do next."""
        self._process = process
        if not isinstance(call := self._find(tree), GuardedCall):
            return call
        operation, facts = call.operation, self.facts
        if operation.under_way and not self._attending:
            return WaitFor(operation.id)
        facts.shared, facts.is_open = tree.root.state.shared, tree.state.is_open
        facts.claimant, facts.refusal = claimant(tree.root.state, self._request.inside), None
        while True:
            self._engine.validate(
                self._tool, operation, tree.root.state
            )  # A person's edit may just have been recorded.
            gated = (not operation.started or operation.was_paused) and not (self._tool.read_only or facts.problem)
            matches = (
                self.finder.earlier(tree.state, call, self._engine.arguments, facts.match, clock.now()) if gated else []
            )
            if self.finder.unasked:
                return CheckProcess(self.finder.unasked)
            facts.earlier = matches.copy
            action = actions.next_action(operation, facts, now := clock.now())
            if isinstance(action, AskLedger):
                claim = replace(action.claim, only_check=True) if only_check else action.claim
                if await self._engine.ask_ledger(claim, tree.root.state) is None:
                    continue
                action = action.granted
            facts.refusal = None
            match action:
                case CheckApproval() if not callable(self._tool.approval):
                    facts.needs_approval = approvers(self._tool.approval)
                case Run() | Recall() | [*_, ev.CallResult()] if only_check:
                    return Concluded()
                case Run([*before, ev.CallStarted() as start]):
                    processes.current.attended[operation.id] = self
                    resumes = operation.was_paused
                    tree.record(tree.root, [*before, replace(start, owner=process)])
                    return Start(start, operation.key, resumes)
                case [ev.CallResult() as result]:
                    return await self._close(tree, call, result, matches)
                case [ev.CallWaiting(kind="match", on=[running])]:
                    if all(each.id != running for each in call.behind):
                        tree.root.record(self._claim(call, running))
                    return WaitFor(running)
                case [ev.CallWaiting() as wait] if wait.doubt == operation.id:
                    return await self._close(tree, call, closing_result(operation, "exception-before-results"), matches)
                case [ev.CallWaiting(kind="timer", doubt=str(id))] if doubt := facts.shared.doubts[id].event:
                    facts.verified[doubt_id(doubt)] = None  # No host waits for a timer. Its next call verifies again.
                case [ev.CallWaiting(kind="timer", over_caps=[_, *_], until=datetime() as until)]:
                    if (until - (facts.refused_at or now)).total_seconds() <= claiming.RUNNING_SECONDS:
                        return Pause("its turn under a cap", (until - now).total_seconds())
                    text = f"This call was not run, because of a rate limit. Ask for it again after {until:%F %T %Z}."
                    return await self._close(tree, call, refusal(operation, text), matches)
                case [ev.CallWaiting(kind="timer")]:
                    facts.foreign_doubts = dict.fromkeys(facts.foreign_doubts)
                case [ev.CallWaiting() as wait]:
                    return self._hold(tree, operation, wait)
                case list():
                    tree.record(tree.root, action)
                case waits.Expire():
                    tree.admit(action.mail)
                case Verify() | Recall() | LoadDoubt() | ResolveElsewhere() | Pause() | CheckApproval():
                    return action
                case _:
                    raise TypeError(f"A guarded call cannot be told to {type(action).__name__}.")

    def _hold(self, tree: TreeWriter, operation: Operation, wait: ev.CallWaiting) -> Pending:
        if wait.kind == "repeat":  # An answer that was meant for the doubt must not free the call from this question.
            wait = replace(wait, question=f"{wait.question}.again")
        if operation.wait is None or operation.wait.question != wait.question:
            tree.root.record(self._engine.with_schema(wait))
        return next(question.pending for question in pending.holding_up(tree.state) if question.operation is operation)

    async def _close(
        self, tree: TreeWriter, call: GuardedCall, result: ev.CallResult, matches: list[EarlierCall]
    ) -> Decision:
        """Give the operation a result that no attempt has just returned."""
        operation, attempted = call.operation, self._attending
        if operation.was_paused and not (result.is_error or operation.happened):
            # A match has run meanwhile. Its result must not count as a second effect, so a new call is told of it.
            tree.root.record(refusal(operation, "This call was paused, and another has done its work."))
            self.operation = None
            return await self.decide(tree, self._process)
        if result.repeats:
            tree.root.record(replace(self._claim(call), process=self._process))
        elif not (result.is_error or operation.started):
            source = next(
                each for each in matches if each.likeness == "arguments" and each.outcome and not each.success
            )
            tree.root.record(replace(self._claim(call, source.id), process=self._process))
            text = "a call to %(tool)s repeats one whose result was lost, and gets that result."
            logs.note(logging.INFO, "recorded_answer", text, tree.root.state, tool=result.tool, call_id=result.call)
        elif result.is_error and operation.wait and operation.wait.kind == "repeat":
            result = replace(result, content=f"{text_of(result.content)} {operation.wait.detail}")
        tree.root.record(result)
        self.result = result
        self.leave()
        self.operation = None
        if not (attempted and result.is_error):
            return RecordedResult.of(result)
        if operation.unresolved and self._tool.if_interrupted == "ask":
            return await self.decide(tree, self._process)  # As a new call, which the gate holds behind the doubt.
        return Concluded()

    # The end of an attempt

    def conclude(self, tree: TreeWriter, attempt: Attempt, outcome: AttemptOutcome) -> bool:
        """Record how an attempt ended. False if `decide` has more to do, since the outcome is unknown."""
        if attempt.paused:
            self.hand_back(tree, attempt.start)
            return True
        if (operation := self._running(tree, attempt.start)) is None:
            if not isinstance(outcome, Unknown):  # It was taken for abandoned, and is in doubt.
                tree.admit(late_results.as_mail(attempt.start, outcome))
            return True
        self.facts.shared = tree.root.state.shared
        tree.record(tree.root, map(self._engine.with_schema, self._engine.ending(operation, outcome)))
        self.result = operation.result
        if not (operation.result or isinstance(attempt.error, Exception | None)):
            self.give_up(tree)  # The task or the process is ending.
        return operation.result is not None

    def give_up(self, tree: TreeWriter) -> None:
        """End an operation whose caller will neither verify nor retry it."""
        if self.operation and self._attending and (operation := tree.root.state.open.get(self.operation.id)):
            tree.root.record(closing_result(operation, "exception-before-results"))

    def keep_undelivered(self, tree: TreeWriter, result: ev.CallResult) -> None:
        """The caller was cancelled before it got this result, which must therefore still answer or hold a repeat."""
        id = self._propose(tree).operation.id
        tree.record(tree.root, [ev.Claimed(id, None, shown=0, repeats=result.call), replace(result, call=id)])

    def hand_back(self, tree: TreeWriter, start: ev.CallStarted) -> None:
        """The attempt neither failed nor finished. The host may make the call again, under its key and its approval."""
        if (operation := self._running(tree, start)) and operation.unresolved:
            self.give_up(tree)  # The attempt before this one is still in doubt.
        elif operation:
            tree.root.record(ev.CallWaiting(operation.id, operation.tool, kind="host"))

    @staticmethod
    def _running(tree: TreeWriter, start: ev.CallStarted) -> Operation | None:
        operation = tree.root.state.open.get(start.call)
        return operation if operation and operation.attempt == start.attempt else None
