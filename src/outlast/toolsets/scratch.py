"""What a tool that acts on a folder of this machine gets for each attempt, so that it can be taken up after a crash."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Scratch:
    """A private folder. It is made before the attempt's start is recorded, and deleted with the session.

    So one that is there and empty shows that the attempt did nothing. An attempt that only reads gets none made.
    """

    folder: Path
    store_folder: Path
    """Where the store keeps its own files on this machine, this folder among them."""
    put_blob: Callable[[bytes], Awaitable[str]]
    is_cancelled: Callable[[], bool]
    """Whether the call is being ended for good. After any other interruption, its `verify` will be asked."""


def mark_cancelled(folder: Path) -> None:
    """Tell whatever an attempt has left running that nobody will come back for it."""
    with suppress(OSError):  # It ran on another machine.
        (folder / "cancelled").touch()
