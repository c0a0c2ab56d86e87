"""`Session`: one conversation, from any process."""

import asyncio
import copy
import dataclasses
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

from outlast import events as ev
from outlast.admin import deletion, edits
from outlast.core import tokens
from outlast.core.ids import check_session_id
from outlast.core.prompt.compaction import plan_cut
from outlast.core.text import scrub
from outlast.core.tree.pending import PendingItem
from outlast.core.values import Happened, NotHappened, Pending, Restored, Result
from outlast.errors import SessionBusy, SessionEnded, SessionNotFound, UsageError
from outlast.journal import StoreLike, codec, open_store
from outlast.messages import Attachment
from outlast.reports.pending import pending, with_earlier
from outlast.reports.waits import Wait, open_waits
from outlast.runtime import clock
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.definition import AgentDefinition
from outlast.runtime.event_loops import blocking, blocking_iterator
from outlast.runtime.hooks import inputs
from outlast.runtime.sessions import inbox, locking, verbs
from outlast.runtime.sessions.journal import Journal, Listener
from outlast.runtime.sessions.recent import RecentJournals
from outlast.runtime.sessions.tenancy import Tenant, checked_context, checked_person
from outlast.runtime.sessions.tree import TreeReader, TreeWriter, is_running, load_tree
from outlast.runtime.turns import commands
from outlast.runtime.turns.model_calls import compact_on_request
from outlast.service import notifications
from outlast.toolsets.outcomes import prompt_of
from outlast.toolsets.values import checked_name, json_value

if TYPE_CHECKING:
    from outlast.history import Change, Format

T = TypeVar("T")
OutputT = TypeVar("OutputT", default=str)
Prompt = str | Attachment | Sequence[str | Attachment]

GRACE_SECONDS = 10.0
_POLL_SECONDS = 0.1
_MAKING_TRIES = 30


class Session(Generic[OutputT]):
    """Get one from `Agent.session`. One made without an agent can do all but run turns.

    It holds nothing between calls but its folded state, and each call first reads what others have appended.

    Args:
        context: A JSON object that is recorded with a new session, such as its user's id. Tools read it as
            `ctx.context`, and no model sees it. An existing session with another context raises `UsageError`.
        created_by: A name that is recorded with a new session. An existing session that was not created under this
            name raises `SessionNotFound`, or `SessionExists` from `run` and `send`.
    """

    def __init__(
        self,
        id: str,
        *,
        store: StoreLike = None,
        agent: AgentDefinition | None = None,
        deps: Any = None,
        context: Mapping[str, Any] | None = None,
        created_by: str | None = None,
    ) -> None:
        self._tenant = Tenant(None if context is None else checked_context(context), checked_person(created_by))
        self.id = check_session_id(id)
        self.store = open_store(store)
        self._agent, self._name, self._deps = agent, agent.name if agent else None, deps
        self._journals = agent.recent_journals if agent else RecentJournals()

    def __repr__(self) -> str:
        return f"<Session {self.store.locate(self.id)}>"

    @property
    def sync(self) -> "SyncSession[OutputT]":
        """Each method as a blocking one, for code with no event loop: `session.sync.run("Hi")`.

        If an exception such as a time limit ends the wait, the turn is suspended before that goes on. Ctrl-C cancels
        the turn, unless a workspace's command is running: then it suspends the turn, and the command goes on.
        """
        return SyncSession(self)

    # Running

    async def run(self, prompt: Prompt, request_id: str | None = None, *, wait: bool = False) -> Result[OutputT]:
        """Start a turn. A `request_id` seen before resumes its turn, or returns its recorded result.

        While another caller is running that turn, this waits for it. With `wait`, stay through timers, signals and
        callbacks, until the turn ends or needs a person.
        """
        result = await self._advance_or_join(prompt, request_id)
        result = await self._stay(result, None if request_id is None else prompt, request_id) if wait else result
        return await self._with_earlier(result)

    async def resume(self, *, wait: bool = False) -> Result[OutputT]:
        """Do the work that the journal or the inbox holds. With none, return the last result and call nothing."""
        result = await self._advance()
        return await self._with_earlier(await self._stay(result) if wait else result)

    async def stream(
        self, prompt: Prompt | None = None, request_id: str | None = None, *, wait: bool = False
    ) -> AsyncGenerator[ev.Event, None]:
        """Run, or resume, and yield each event once it is durable, text as it is written, and `Finished` last.

        `wait` is as for `run`. The events of a run that another process makes meanwhile are not yielded.
        """
        queue: asyncio.Queue[ev.Event | None] = asyncio.Queue()

        async def advance() -> Result[OutputT]:
            result = await self._advance_or_join(prompt, request_id, queue.put_nowait)
            again = None if request_id is None else prompt
            return await self._stay(result, again, request_id, queue.put_nowait) if wait else result

        task = asyncio.create_task(advance())
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while event := await queue.get():
                yield event
            yield ev.Finished(task.result())
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    # Reading

    async def events(self, after: int = 0, follow: bool = False) -> AsyncGenerator[ev.Event, None]:
        """The journal's events past `after`. With `follow`, also those to come, until the session ends."""
        if not follow and not await self.store.read(self.id):
            raise SessionNotFound(f"There is no session {self.id} at {self.store.locate(self.id)}.")
        if self._tenant.created_by:
            async for first in codec.scan(self.store, self.id, follow=follow):
                if isinstance(first, ev.SessionStart):
                    self._tenant.check_creator(first, self.store.locate(self.id))
                break
            else:
                return
        async for event in codec.scan(self.store, self.id, after, follow):
            yield event

    async def result(self) -> Result[OutputT]:
        """The last turn's result. It runs nothing, and raises `SessionBusy` while that turn is running.

        A turn whose process has died is `suspended`. Without an agent, a typed output is its JSON text.
        """
        with self._journal() as journal:
            view, seen = await self._view(journal), None
            while journal.state.turn and not journal.state.runs.last_stop and seen != (seen := journal.state.seq):
                if await is_running(self.store, self.id):
                    raise SessionBusy(f"Session {self.id} is running a turn, which has no result yet.")
                view = await self._view(journal)  # The turn may have ended since it was read.
            result: Result[OutputT] = await commands.read_result(view, self._agent)
        return await self._with_earlier(result)

    async def context(self) -> dict[str, Any]:
        """The context that is recorded with the session. It is empty if none was given."""
        with self._journal() as journal:
            return copy.deepcopy((await self._view(journal)).root.state.context)

    async def pending(self) -> list[Pending]:
        """All that a person can decide: what the turn waits for, then the other unknown outcomes."""
        with self._journal() as journal:
            summary = await self.store.summary(self.id)
            only_mail = summary is not None and not summary.agent  # It has no first line yet.
            view = await self._view(journal, may_create=only_mail)
            found = [item.pending for item in pending(view.state)]
            return found if self._tenant.created_by else await with_earlier(self.store, view.state, found)

    async def waits(self) -> list[Wait]:
        """The open timers, signals, callbacks and background tasks, with those of its sub-agents."""
        with self._journal() as journal:
            return copy.deepcopy(open_waits((await self._view(journal)).state))

    async def checkpoints(self) -> list[int]:
        """The `seq` of each checkpoint. One precedes each turn."""
        with self._journal() as journal:
            await journal.refresh()
            if not journal.state.seq:
                raise SessionNotFound(f"There is no session {self.id} at {self.store.locate(self.id)}.")
            self._tenant.check_creator(journal.state.start, self.store.locate(self.id))
            return list(journal.index.turns.checkpoints)

    # Deciding and steering, whoever the writer is

    async def approve(self, id: str, *, by: str | None = None, arguments: Mapping[str, Any] | None = None) -> None:
        """Let a waiting call run. `resume` acts on it. Here and on the other decisions, `by` records who decided.

        `arguments` replace all those of the call. If they do not fit `Pending.schema`, this raises `UsageError`.

        An argument that is left out gets its default. One that is left as it was shown keeps its value, even a masked
        secret, but an edit cannot carry a new secret. If the tool's own validator refuses an edit, the call is pending
        again under a new id. The model is not told `by`, which has at most 200 characters.
        """
        by, edit = checked_person(by), None if arguments is None else verbs.typed_value(arguments, "The arguments")
        if arguments is not None and not isinstance(edit, dict):
            raise UsageError(f"The arguments are a JSON object, such as a dict, not {type(arguments).__name__}.")
        await self._answer(id, lambda question: verbs.decision(question, True, None, by, edit))

    async def deny(self, id: str, reason: str | None = None, *, by: str | None = None) -> None:
        """Refuse a waiting call. The model reads the reason."""
        by = checked_person(by)
        await self._answer(id, lambda question: verbs.decision(question, False, str(reason) if reason else None, by))

    async def resolve(
        self, id: str, outcome: Happened | NotHappened, *, follow_up: bool = False, by: str | None = None
    ) -> None:
        """Say what became of a call of unknown outcome. An output that does not fit its tool raises `UsageError`.

        With `follow_up`, an idle session becomes runnable: `resume` starts a turn in which the model is told.
        """
        if not isinstance(outcome, Happened | NotHappened):
            raise UsageError(f"An outcome is Happened(output) or NotHappened(), not {outcome!r}.")
        by = checked_person(by)
        await self._answer(id, lambda question: verbs.resolution(question, outcome, bool(follow_up), by))

    async def undo(self, id: str, *, by: str | None = None) -> None:
        """Undo the finished steps of a partly done call, newest first. The model is told when it is next asked.

        Steps that have no `undo` still stand, and stay pending as a partly done call. The undos are run by the writer
        that is running a turn, or else by this call. A session without an agent leaves them to the next `resume`.

        It raises `UsageError` while a step has an unknown outcome, or while a repeat is going on from the steps.
        """
        by = checked_person(by)
        with self._journal() as journal:
            await inbox.request_undo(await self._view(journal), id, by)
        if self._agent:
            with suppress(SessionBusy, SessionEnded):
                await self._advance(command=commands.undo)

    async def answer(self, id: str, value: Any, *, by: str | None = None) -> None:
        """Answer a tool's question. A value that does not fit the question's schema raises `UsageError`."""
        plain, by = verbs.typed_value(value, "The answer"), checked_person(by)
        await self._answer(id, lambda question: verbs.answer(question, plain, by))

    async def signal(
        self, name: str, value: Any = None, request_id: str | None = None, *, wait: str | None = None
    ) -> None:
        """Queue a value for `ctx.wait(name)`. It stays queued until a wait takes it.

        If the sender may retry, give a `request_id`: each is queued once.

        `wait` is the `operation` of one of `waits()`. Only that wait gets the value, and nothing is queued. If it
        has ended or already has a value, this raises `NotPending`, so a retry needs no `request_id`.
        """
        item = ev.Signalled(
            checked_name(name, "a signal"), json_value(value, "The signal"), _checked_request_id(request_id)
        )
        with self._journal() as journal:
            view = await self._view(journal)
            await (inbox.send(journal, item) if wait is None else inbox.signal_wait(view, str(wait), item))

    async def send(self, text: Prompt, request_id: str | None = None) -> None:
        """Store a message durably. A running turn gets it at its next step. Otherwise `resume` starts one with it."""
        await self._send(ev.MessageQueued(prompt_of(text), _checked_request_id(request_id)))

    async def _send(self, message: ev.MessageQueued) -> None:
        async def deliver(tree: TreeWriter, as_writer: bool = True) -> None:
            if self._agent:
                return await inputs.send(AgentRun(tree, tree.root, self._agent, self._deps), message, as_writer)
            await inbox.send(tree.root, message)

        for waited in range(_MAKING_TRIES):
            if not self._agent or await self.store.read(self.id):
                break
            with suppress(SessionBusy):  # Another is making it, and mail should not get there first.
                return await self._write(deliver, may_create=True, patience=0)
            await asyncio.sleep(0.01 * waited)
        with self._journal() as journal:
            await self._view(journal, may_create=bool(self._agent))
            if any(self._tenant) and not journal.state.seq:  # Mail cannot say whose session it is to be.
                raise SessionBusy(f"Another process is still creating session {self.id}.")
            await deliver(TreeWriter(journal), as_writer=False)

    async def cancel(self, *, by: str | None = None) -> bool:
        """End the open turn for good. Returns once that is on record, with whether there was one.

        The finished steps of its resumable calls are undone: by the writer that is running the turn, or else by
        this call. A session without an agent cannot do that, and leaves it to the next `resume`.
        """
        by = checked_person(by)
        cancelled = await self._stop(lambda turn: ev.TurnStopping(turn, "cancelled", "cancelled", by=by))
        if cancelled and self._agent:
            with self._journal() as journal:
                tree_state = (await self._view(journal)).state
                owes_undo = tree_state.owes_undo(tree_state.root)
            if owes_undo:
                with suppress(SessionBusy, SessionEnded):
                    await self._advance()
        return cancelled

    async def suspend(self, grace: float = GRACE_SECONDS) -> bool:
        """Stop the running turn resumably, giving its tools `grace` seconds. Returns whether one was running."""
        if not isinstance(grace, int | float) or not 0 <= grace <= 1e9:
            raise UsageError(f"The grace must be a finite number of seconds, from 0, not {grace!r}.")
        return await self._stop(lambda turn: ev.SuspendRequested(turn, grace), await is_running(self.store, self.id))

    # Changing the session, as its writer

    async def set_context(self, context: Mapping[str, Any]) -> None:
        """Replace the session's context. While a turn is open, even a waiting one, this raises `UsageError`."""
        plain = checked_context(context)
        await self._write(lambda tree: edits.set_context(tree, plain))
        self._tenant = self._tenant._replace(context=None if self._tenant.context is None else plain)

    async def end(self) -> None:
        """Cancel the open turn, and end the session and its children. They can still be read and forked."""

        await self.cancel()
        await self._write(edits.end, patience=GRACE_SECONDS)

    async def delete(self, *, force: bool = False) -> None:
        """Remove the session with its sub-agents, mail and attachments, for good. Its id takes nothing more.

        Without `force`, one with an open turn, an unknown outcome or unread mail raises `UsageError`. With it, no
        step is undone. While a writer holds the session, this raises `SessionBusy` either way: cancel it first.
        """
        check = partial(locking.check_root, agent=self._name, tenant=self._tenant)
        await deletion.delete(self.store, self.id, bool(force), check)
        self._journals.take(self.store, self.id)  # So that its text does not stay in memory.

    async def compact(self, summarize: bool = True) -> bool:
        """Replace the older history by the model's summary, or by excerpts. Returns whether there was any to cut."""
        agent = self._needs_agent() if summarize else None

        async def work(tree: TreeWriter) -> bool:
            state = tree.root.state
            locking.check_open(state)
            if (cut := plan_cut(state, state)) is None:
                return False
            if agent:
                return await compact_on_request(AgentRun(tree, tree.root, agent, self._deps), cut)
            async with tree.editing(tree.root, "compacting"):
                tree.root.record(cut.event())
            return True

        return await self._write(work)

    async def withhold(self, seq: int) -> None:
        """Keep one prompt, message, reply or result out of later requests. It stays in the journal."""
        with self._journal() as journal:
            await journal.refresh()
            root_id = journal.state.start.root
        owner = Session[str](root_id, store=self.store, created_by=self._tenant.created_by) if root_id else self
        await owner._write(lambda tree: edits.withhold(tree, self.id, seq))

    async def rewind(self, to: int, *, files: bool = False) -> Restored | None:
        """Go back to a checkpoint, cancelling any open turn. Nothing is erased, and no effect is undone.

        With `files`, it also restores what a workspace's file tools have changed since, and says what it did. If
        anything else has changed one of those files, it raises `UsageError` and does nothing.
        """
        return await self._write(lambda tree: edits.rewind(tree, to, bool(files)))

    async def fork(self, at: int, new_id: str) -> "Session[OutputT]":
        """A new session with this one's history up to a checkpoint, its own keys, and no children."""
        fork = Session[OutputT](new_id, store=self.store, agent=self._agent, deps=self._deps)
        with self._journal() as journal:
            view = await self._view(journal)
            await edits.check_checkpoint(journal, at)
            await edits.create(self.store, new_id, edits.forked(view, at, new_id))
        return fork

    async def import_history(self, messages: Sequence[Any], *, format: "Format") -> "list[Change]":
        """Make this new session from a provider's message list, and return what had to be repaired.

        A call with no result is in doubt. It has no idempotency key, so `verify`'s `NotHappened` does not count for it.
        """
        from outlast.history import convert, repair

        agent, repaired = self._needs_agent(), repair(messages, format=format)
        history = convert.to_messages(messages, format)
        await edits.create(self.store, self.id, edits.imported(self.id, agent, history, self._tenant))
        with self._journal() as journal:
            async for event in self.events():
                journal.emit(event)
        return repaired.changes

    # Reaching the journal: as a reader, as the writer, or by mail

    async def _advance(
        self,
        prompt: Prompt | None = None,
        request_id: str | None = None,
        *,
        listener: Listener | None = None,
        takeover: int | None = None,
        in_runner: bool = False,
        command: Callable[[AgentRun], Awaitable[Result[OutputT]]] = commands.resume,
    ) -> Result[OutputT]:
        agent = self._needs_agent()
        content, request_id = None if prompt is None else prompt_of(prompt), _checked_request_id(request_id)

        def work(tree: TreeWriter) -> Awaitable[Result[OutputT]]:
            run = AgentRun(tree, tree.root, agent, self._deps)
            return command(run) if content is None else commands.start(run, content, request_id)

        listeners, may_create = (listener,) if listener else (), content is not None
        if agent.on_waiting is None or in_runner:  # A runner's `Notifier` delivers, and pauses after a failure.
            return await self._write(work, listeners, may_create=may_create, takeover=takeover)
        async with notifications.around_run(self.store, self.id, agent.on_waiting, self._journals) as listen:
            return await self._write(work, (*listeners, listen), may_create=may_create, takeover=takeover)

    async def _advance_or_join(
        self, prompt: Prompt | None, request_id: str | None, listener: Listener | None = None
    ) -> Result[OutputT]:
        """If another caller is running this same request, wait for its result, or take over when it stops."""
        now = asyncio.get_running_loop().time
        deadline = now() + GRACE_SECONDS
        while True:
            try:
                return await self._advance(prompt, request_id, listener=listener)
            except SessionBusy:
                if prompt is None or not (request_id := _checked_request_id(request_id)):
                    raise
                with self._journal() as journal:
                    view = await self._view(journal, may_create=True)
                    state = journal.state
                    is_known = inbox.seen_before(state, request_id, prompt_of(prompt))
                    if (record := state.turn_of(request_id)) and record.end:  # A later turn has the session.
                        return await commands.read_result(view, self._agent, record)
                    # A writer that has no turn yet may still be checking this prompt with its `input` hook.
                    if not is_known and ((state.turn and not state.runs.last_stop) or now() > deadline):
                        raise
            await asyncio.sleep(_POLL_SECONDS)

    async def _stay(
        self,
        result: Result[OutputT],
        prompt: Prompt | None = None,
        request_id: str | None = None,
        listener: Listener | None = None,
    ) -> Result[OutputT]:
        """No lock is held between the runs, so another process may move the turn on first."""
        while result.status == "waiting" and not result.pending:
            await asyncio.sleep(_POLL_SECONDS)
            now = await self.store.summary(self.id)
            stands = now and (now.state, now.runnable, now.wake_at, now.undecided)
            due = result.wake_at is not None and result.wake_at <= clock.now()
            if due or stands != ("waiting", False, result.wake_at, len(result.unknown)):
                with suppress(SessionBusy):
                    result = await self._advance(prompt, request_id, listener=listener)
        return result

    async def _with_earlier(self, result: Result[OutputT]) -> Result[OutputT]:
        """Only a result that is returned gets this. One in an event may be passed on to a user."""
        if self._tenant.created_by or all(item.kind != "repeat" for item in result.pending):
            return result
        with self._journal() as journal:
            found = await with_earlier(self.store, (await self._view(journal)).state, result.pending)
        return dataclasses.replace(result, pending=found)

    async def _interrupt(self) -> bool:
        """What Ctrl-C does. Work that can go on without this process, such as a long build, is not thrown away."""
        with self._journal() as journal:
            calls = (await self._view(journal)).state.open_operations()
            goes_on_alone = any(call.started and call.started.scratch for _, call in calls)
        return await (self.suspend(grace=0) if goes_on_alone else self.cancel())

    def _needs_agent(self) -> AgentDefinition:
        if self._agent is None:
            raise UsageError("This needs the agent's code: get the session from agent.session(...).")
        return self._agent

    @contextmanager
    def _journal(self, above: tuple[Listener, ...] = ()) -> Iterator[Journal]:
        """Each use has a folded journal to itself, so a call from another task or thread shares no state."""
        with self._journals.borrowed(self.store, self.id) as journal:
            journal.listeners = self._agent.listeners(above) if self._agent else above
            try:
                yield journal
            finally:
                journal.listeners = ()

    async def _view(self, journal: Journal, may_create: bool = False) -> TreeReader:
        view = await load_tree(journal)
        locking.check_root(journal, self._name, may_create, self._tenant)
        return view

    async def _write(
        self, work: Callable[[TreeWriter], Awaitable[T]], listeners: tuple[Listener, ...] = (), **how: Any
    ) -> T:
        with self._journal(listeners) as journal:
            tree = TreeWriter(journal)
            return await locking.write(tree, lambda: work(tree), agent=self._name, tenant=self._tenant, **how)

    async def _answer(self, id: str, reply: Callable[[PendingItem], ev.Decided | ev.Resolved | ev.Answered]) -> None:
        with self._journal() as journal:
            await journal.refresh()
            locking.check_root(journal, self._name, tenant=self._tenant)
            await inbox.answer(TreeReader(journal), id, reply)

    async def _stop(self, mail: Callable[[int], ev.Posted], wanted: bool = True) -> bool:
        with self._journal() as journal:
            await self._view(journal)
            if not journal.state.has_ended:
                locking.check_open(journal.state)  # The turn of a moved session goes on elsewhere.
            if not wanted or not journal.state.turn or journal.state.end:
                return False
            await inbox.post(self.store, self.id, mail(journal.state.turn.seq))
            await locking.deliver_mail(journal)
            return True


class SyncSession(Generic[OutputT]):
    """`Session.sync`. The methods are assigned one by one so that a type checker infers their signatures."""

    def __init__(self, session: Session[OutputT]) -> None:
        self.run = blocking(session.run, session._interrupt)
        self.resume = blocking(session.resume, session._interrupt)
        self.stream = blocking_iterator(session.stream, session._interrupt)
        self.events = blocking_iterator(session.events)
        self.result = blocking(session.result)
        self.context = blocking(session.context)
        self.pending = blocking(session.pending)
        self.waits = blocking(session.waits)
        self.checkpoints = blocking(session.checkpoints)
        self.approve = blocking(session.approve)
        self.deny = blocking(session.deny)
        self.resolve = blocking(session.resolve)
        self.undo = blocking(session.undo)
        self.answer = blocking(session.answer)
        self.signal = blocking(session.signal)
        self.send = blocking(session.send)
        self.cancel = blocking(session.cancel)
        self.suspend = blocking(session.suspend)
        self.set_context = blocking(session.set_context)
        self.end = blocking(session.end)
        self.delete = blocking(session.delete)
        self.compact = blocking(session.compact)
        self.withhold = blocking(session.withhold)
        self.rewind = blocking(session.rewind)
        self.fork = blocking(session.fork)
        self.import_history = blocking(session.import_history)


def _checked_request_id(request_id: str | None) -> str | None:
    if not isinstance(request_id, str | None):
        raise UsageError(f"A request id is a string, not {request_id!r}.")
    return request_id and str(scrub(request_id))


async def complete(token: str, value: Any = None, *, store: StoreLike = None, error: str | None = None) -> None:
    """Answer the callback that `ctx.callback` made this token for, with a value or with an `error`.

    Giving the same answer again succeeds and changes nothing. A token that is unknown, has expired or has another
    answer raises `NotPending`.
    """
    if not isinstance(error, str | None):
        raise UsageError(f"A callback's error is a string, not {type(error).__name__}.")
    plain = json_value([value, error], "The callback's answer")
    if (root_id := tokens.root_of(token)) is None:
        raise inbox.unknown_token()
    await inbox.complete(TreeReader(Journal(open_store(store), root_id)), token, *plain)


def sharing(session: Session[OutputT], journals: RecentJournals) -> Session[OutputT]:
    """Have a session keep its folded journal among these. One without an agent otherwise keeps it to itself."""
    session._journals = journals
    return session


async def send_interactive(session: Session[Any], text: Prompt, request_id: str) -> None:
    """`send`, for a chat. The message gets a reply even if the turn is waiting, and a double click counts once."""
    await session._send(ev.MessageQueued(prompt_of(text), _checked_request_id(request_id), interactive=True))


async def take_over(session: Session[OutputT], token: int | None, listener: Listener | None = None) -> Result[OutputT]:
    """`resume`, for a runner or a worker. In a store that can fence, a token displaces a writer that seems alive."""
    return await session._advance(listener=listener, takeover=token, in_runner=True)
