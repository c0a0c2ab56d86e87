"""The file store's owner locks: a locked, empty file for each process, in the subfolder `.owners`."""

import os
import re
import secrets
import threading
from contextlib import suppress

from outlast.journal.disk import Disk
from outlast.journal.linefile import close_locked, is_held, open_locked
from outlast.journal.owners import OwnerState

_NAME = re.compile(r"file-[0-9a-f]{32}")
_lock = threading.Lock()
_names: dict[str, str] = {}
"""This process's lock in each folder. It is not kept by a `FileStore`, as a process makes many for one folder."""


def _forget_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _names.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def held_name(disk: Disk, folder: str) -> str | None:
    """The name of this process's lock, unless it has none or somebody removed its file."""
    name = _names.get(folder)
    return name if name and disk.exists(f"{folder}/{name}") else None


def hold(disk: Disk, folder: str) -> str:
    """Take a lock unless the process has one, and remove the files of dead processes."""
    with _lock:
        if name := held_name(disk, folder):
            return name
        for other in filter(_NAME.fullmatch, disk.names(folder)):
            with suppress(OSError):
                if (descriptor := open_locked(disk, f"{folder}/{other}")) is not None:
                    try:
                        disk.remove(f"{folder}/{other}")
                    finally:
                        close_locked(disk, descriptor)
        while True:  # Another process may be removing the new file, which it found before it was locked.
            name = f"file-{secrets.token_hex(16)}"
            if open_locked(disk, f"{folder}/{name}") is not None:
                _names[folder] = name
                return name


def state(disk: Disk, folder: str, name: str) -> OwnerState:
    if not _NAME.fullmatch(name):
        return "lost"
    return "held" if is_held(disk, f"{folder}/{name}") else "ended"
