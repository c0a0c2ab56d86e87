"""`concurrency=`: how many calls of one tool run at once in this process, in all its threads and event loops."""

import os
import threading
from concurrent.futures import Future

Ticket = Future[None]
"""It is done once its call may run."""


class ToolQueues:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[str, set[Ticket]] = {}
        self._waiting: dict[str, dict[Ticket, int]] = {}
        """In order of arrival, each with its tool's limit."""

    def join(self, tool: str, limit: int) -> Ticket:
        ticket = Ticket()
        ticket.set_running_or_notify_cancel()  # Only `leave` ends it.
        with self._lock:
            self._waiting.setdefault(tool, {})[ticket] = limit
        self._admit(tool)
        return ticket

    def leave(self, tool: str, ticket: Ticket) -> None:
        with self._lock:
            self._waiting.get(tool, {}).pop(ticket, None)
            self._running.get(tool, set()).discard(ticket)
        self._admit(tool)

    def _admit(self, tool: str) -> None:
        with self._lock:
            waiting, running, admitted = self._waiting.get(tool, {}), self._running.setdefault(tool, set()), []
            while waiting and len(running) < waiting[first := next(iter(waiting))]:
                del waiting[first]
                running.add(first)
                admitted.append(first)
        for ticket in admitted:
            ticket.set_result(None)


queues = ToolQueues()
os.register_at_fork(after_in_child=queues.__init__)  # type: ignore[misc]
