"""The kernel lock on a root's journal file, which ends with its process."""

import fcntl
import os
import time

_held: set[int] = set()


def _close_in_child() -> None:
    # A forked child shares its parent's locks, and would keep them after the parent's death.
    for descriptor in _held:
        os.close(descriptor)
    _held.clear()


os.register_at_fork(after_in_child=_close_in_child)


def _try(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(descriptor: int) -> bool:
    """Whether a writer holds this file, through another descriptor."""
    if not _try(descriptor, fcntl.LOCK_SH):
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


def lock(descriptor: int) -> bool:
    """Take the lock unless a writer has it. A reader's probe is only waited out."""
    while not _try(descriptor, fcntl.LOCK_EX):
        if is_locked(descriptor):
            return False
        time.sleep(0.001)
    _held.add(descriptor)
    return True


def unlock(descriptor: int) -> None:
    _held.discard(descriptor)
    fcntl.flock(descriptor, fcntl.LOCK_UN)
