"""A lock for the tasks of any threads and event loops, which get it in order of arrival."""

import asyncio
import threading
from concurrent.futures import Future

from outlast.errors import SessionBusy


class FairLock:
    """A waiter gives up once the lock has not changed hands for `patience` seconds."""

    def __init__(self, session_id: str, patience: float) -> None:
        self._session_id, self._patience = session_id, patience
        self._guard = threading.RLock()  # The garbage collector may end a task on a thread that holds this.
        self._waiting: dict[Future[None], None] = {}
        self._is_held, self._handovers = False, 0

    async def __aenter__(self) -> None:
        with self._guard:
            if not self._is_held:
                self._is_held = True
                return
            turn = Future[None]()
            self._waiting[turn] = None
        try:
            handovers, granted = -1, asyncio.wrap_future(turn)
            while not turn.done():
                if handovers == (handovers := self._handovers):
                    raise SessionBusy(
                        f"Another call in this process has stopped while it was writing {self._session_id}."
                    )
                await asyncio.wait([granted], timeout=self._patience)
        except BaseException:
            with self._guard:
                if turn in self._waiting:
                    del self._waiting[turn]
                else:
                    self._release()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._release()

    def _release(self) -> None:
        with self._guard:
            self._is_held, self._handovers = bool(self._waiting), self._handovers + 1
            if self._waiting:
                del self._waiting[turn := next(iter(self._waiting))]
                turn.set_result(None)
