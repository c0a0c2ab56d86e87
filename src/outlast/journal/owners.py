"""Owner locks, by which one process can tell whether another, which started some call, is still there."""

from typing import Literal, Protocol, runtime_checkable

OwnerState = Literal["held", "ended", "lost"]
"""`held`: the process has its lock, or lost it so recently that it may take it again. `ended`: the process is known to
be dead. `lost`: the lock is gone but the process may be alive, so what it started may still take effect."""


@runtime_checkable
class OwnerLocks(Protocol):
    """An optional ability of a `Store`: a named lock that ends with its process."""

    async def owner(self) -> str:
        """The name of a lock that this process holds from now on. It is fit to store in a journal.

        Only the first call does any real work, so ask for each call that you start. A forked child gets another name.
        """

    async def owner_state(self, name: str) -> OwnerState:
        """How the lock of that name stands. One that another kind of store gave out is `lost`."""
