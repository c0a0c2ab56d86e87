"""The scratch folders of a store's sessions on this machine: one for each root, and in that one for each attempt."""

import asyncio
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from outlast.core.ids import is_session_id
from outlast.core.operations.operation import Operation
from outlast.core.text import digest
from outlast.errors import StoreError
from outlast.journal import FileStore, Store
from outlast.runtime import clock
from outlast.toolsets.scratch import mark_cancelled


def store_folder(store: Store) -> Path:
    """A store that has no folder of its own gets one among the user's state."""
    if isinstance(store, FileStore):
        return Path(store.folder)
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "outlast", digest(store.locate("scratch"))[:16])


def home(store: Store, root_id: str = "") -> Path:
    return store_folder(store) / ".scratch" / root_id


def make(store: Store, root_id: str, key: str) -> str:
    """Returns its name. No two are alike, so one that a crash left with no start stands for no other attempt."""
    name = f"{key}.{clock.token()[:12]}"
    try:
        for folder in (home(store), home(store, root_id), home(store, root_id) / name):
            folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"Cannot make the folder {error.filename}: {error.strerror}.") from error
    return name


def cancel(store: Store, root_id: str, operations: Iterable[Operation]) -> None:
    for operation in operations:
        if operation.started and operation.started.scratch:
            mark_cancelled(home(store, root_id) / operation.started.scratch)


async def remove(store: Store, root_id: str) -> None:
    if os.path.exists(folder := home(store, root_id)):
        await asyncio.to_thread(_remove, folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # A command that still runs may add a file meanwhile.
    try:
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)
    except OSError as error:
        raise StoreError(f"Cannot remove {error.filename} of a deleted session: {error.strerror}.") from error


def roots(store: Store) -> list[str]:
    try:
        return list(filter(is_session_id, os.listdir(home(store))))
    except OSError:
        return []
