"""Which processes of a file store are alive: each has a locked, empty file in the subfolder `.owners`.

A lock belongs to a file and not to its name. So a process locks one file, and links it into every store that it uses.
"""

import os
import re
import secrets
import threading
from contextlib import suppress

from outlast.journal.disk import Disk, FileSignature
from outlast.journal.linefile import close_locked, is_held, open_locked
from outlast.journal.store import ProcessState

_ID = re.compile(r"file-[0-9a-f]{32}")
_lock = threading.Lock()
_ids: dict[str, tuple[str, FileSignature | None]] = {}
"""This process's id in each folder, and its file. No `FileStore` keeps it, as a process makes many for one folder."""
_links: dict[int, list[str]] = {}
"""The descriptor of each locked file, with the paths that it was given. There is one file for each file system."""


def _forget_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _ids.clear()
    _links.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def last_id(folder: str) -> str | None:
    return _ids[folder][0] if folder in _ids else None


def known_id(disk: Disk, folder: str) -> str | None:
    """None if this process has no id there, or somebody removed or replaced its file."""
    id, signature = _ids.get(folder, (None, None))
    return id if signature and disk.signature(f"{folder}/{id}") == signature else None


def register(disk: Disk, folder: str) -> str:
    """Take an id unless the process has one, and remove the files of dead processes."""
    with _lock:
        if id := known_id(disk, folder):
            return id
        for other in filter(_ID.fullmatch, disk.names(folder)):
            with suppress(OSError):
                if (descriptor := open_locked(disk, f"{folder}/{other}")) is not None:
                    try:
                        disk.remove(f"{folder}/{other}")
                    finally:
                        close_locked(disk, descriptor)
        while True:  # Another process may be removing a new file, which it found before it was locked.
            id = f"file-{secrets.token_hex(16)}"
            if _link(disk, path := f"{folder}/{id}") or _make(disk, path):
                _ids[folder] = id, disk.signature(path)
                return id


def _link(disk: Disk, path: str) -> bool:
    for descriptor, paths in list(_links.items()):
        held = disk.stat(descriptor)
        while paths and not ((found := disk.signature(paths[-1])) and found.inode == held.st_ino):
            paths.pop()  # Its folder is gone.
        if paths:
            with suppress(OSError):  # It is on another file system, or has as many links as it may.
                disk.link(paths[-1], path)
                paths.append(path)
                return True
        elif not held.st_nlink:
            del _links[descriptor]
            close_locked(disk, descriptor)
    return False


def _make(disk: Disk, path: str) -> bool:
    if (descriptor := open_locked(disk, path)) is not None:
        _links[descriptor] = [path]
    return descriptor is not None


def state(disk: Disk, folder: str, id: str) -> ProcessState:
    if not _ID.fullmatch(id):
        return "lost"
    return "alive" if is_held(disk, f"{folder}/{id}") else "ended"
