"""What the file store keeps beside its journals, and how it deletes a tree. These methods block."""

import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from outlast.core.ids import check_session_id, is_session_id
from outlast.journal import data
from outlast.journal.disk import Disk
from outlast.journal.folder_summaries import is_tombstone
from outlast.journal.linefile import CHUNK, make_folders, read_lines
from outlast.journal.summary import lines_with, parse, read_head


class _ChildMention(msgspec.Struct):
    type: str
    agent_id: str = ""


_lines = msgspec.json.Decoder(_ChildMention)


class FolderData:
    """`.data/<root>/` holds a tree's blobs and snapshots, and `.deleting/<root>` the children left to remove."""

    def __init__(self, disk: Disk, folder: str) -> None:
        self._disk, self._folder, self._deleting = disk, folder, f"{folder}/.deleting"
        self._creating = f"{folder}/.creating"

    def _home(self, root_id: str) -> str:
        return f"{self._folder}/.data/{check_session_id(root_id)}"

    def save_snapshot(self, root_id: str, session_id: str, snapshot: bytes) -> None:
        # It is not synced, so a power cut can leave any part of it. The checksum tells.
        name = f"{check_session_id(session_id)}.snapshot"
        if len(snapshot) <= data.LARGEST_BYTES:
            self._keep(root_id, name, _checksum(snapshot) + snapshot, durable=False)

    def has_snapshot(self, root_id: str, session_id: str) -> bool:
        return self._disk.exists(f"{self._home(root_id)}/{check_session_id(session_id)}.snapshot")

    def load_snapshot(self, root_id: str, session_id: str) -> bytes | None:
        stored = self._read(f"{self._home(root_id)}/{check_session_id(session_id)}.snapshot") or b""
        return snapshot if stored[:4] == _checksum(snapshot := stored[4:]) else None

    def put_blob(self, root_id: str, blob: bytes) -> str:
        if not self._keep(root_id, name := data.name_blob(blob), blob, durable=True):
            raise data.was_deleted(root_id)
        return name

    def get_blob(self, root_id: str, name: str) -> bytes | None:
        path = f"{self._home(root_id)}/{name}"
        return data.checked_blob(root_id, name, self._read(path)) if data.is_blob_name(name) else None

    def blob_names(self, root_id: str) -> list[str]:
        return sorted(filter(data.is_blob_name, self._names(self._home(root_id))))

    def _keep(self, root_id: str, name: str, content: bytes, durable: bool) -> bool:
        """False if the root is deleted. No lock is held, so it looks again afterwards, and clears up if it lost."""
        home = self._home(root_id)
        if is_tombstone(self._disk, self._folder, root_id):
            return False
        try:
            make_folders(self._disk, home)
            self._write(f"{home}/{name}", f"{home}/.{secrets.token_hex(8)}.draft", content, durable)
            if durable:  # Whoever made these folders may have died before syncing them.
                self._disk.sync_folder(os.path.dirname(home))
                self._disk.sync_folder(self._folder)
        except FileNotFoundError:
            if not is_tombstone(self._disk, self._folder, root_id):
                raise
        if deleted := is_tombstone(self._disk, self._folder, root_id):
            self._remove_home(root_id)
        return not deleted

    # Creating. A fork that is killed leaves its source's text in a draft and in blobs, so a note says where to look.

    def begin_creation(self, session_id: str) -> None:
        make_folders(self._disk, self._creating)
        self._disk.close(self._disk.open(f"{self._creating}/{session_id}", os.O_WRONLY | os.O_CREAT))
        self._disk.sync_folder(self._creating)

    def end_creation(self, session_id: str) -> None:
        self._remove(f"{self._creating}/{session_id}")

    def unfinished_creations(self) -> list[str]:
        return list(filter(is_session_id, self._names(self._creating)))

    def abandon_creation(self, session_id: str) -> None:
        """The caller holds the journal's lock. A journal that has any line stays, with its blobs."""
        journal = self._journal(session_id)
        self._remove(f"{journal}.draft")
        if not any(self._chunks(journal)):
            self._remove_home(session_id)
            if not self._disk.exists(f"{self._folder}/{session_id}.inbox"):
                self._remove(journal)
        self._disk.sync_folder(self._folder)
        self.end_creation(session_id)

    # Deleting

    def begin_deletion(self, root_id: str, children: list[str], tombstone: bytes) -> None:
        """The caller holds the tree. Only its journals name its children, so they are listed before the root goes."""
        make_folders(self._disk, self._deleting)
        self._disk.sync_folder(self._folder)
        note, journal = f"{self._deleting}/{root_id}", self._journal(root_id)
        self._write(note, f"{self._deleting}/.{root_id}", "\n".join(children).encode(), durable=True)
        self._write(journal, f"{journal}.draft", tombstone, durable=True)

    def interrupted_deletions(self) -> list[str]:
        """A note with no tombstone is ignored: its deletion never took effect, or is about to."""
        roots = filter(is_session_id, self._names(self._deleting))
        return [root_id for root_id in roots if is_tombstone(self._disk, self._folder, root_id)]

    def children_to_delete(self, root_id: str) -> list[str]:
        listed = self._read(f"{self._deleting}/{root_id}") or b""
        return list(filter(is_session_id, listed.decode(errors="replace").split()))

    def finish_deletion(self, root_id: str) -> None:
        """Remove all but the tombstone. Any number of processes may do so at once."""
        note = f"{self._deleting}/{root_id}"
        self._disk.sync_folder(self._folder)  # The tombstone must be durable before anything else goes.
        for child in self.children_to_delete(root_id):
            if self._root_of(child) in (root_id, None):  # Its id may have been used again since a crash.
                self._remove(self._journal(child), f"{self._journal(child)}.draft")
        self._remove(f"{self._folder}/{root_id}.inbox", f"{self._folder}/{root_id}.inbox.draft")
        self._remove_home(root_id)
        self._disk.sync_folder(self._folder)
        self._remove(note)

    def descendants(self, root_id: str) -> list[str]:
        found, seen = [root_id], {root_id}
        for parent in found:
            # Each child, and whether it was named since the last fork. Those from before may be another root's.
            named: dict[str, bool] = {}
            for chunk in self._chunks(self._journal(parent)):
                for line in filter(None, (parse(line, _lines) for line in lines_with(b'"type"', chunk))):
                    if line.type == "fork":
                        named = dict.fromkeys(named, False)
                    elif line.type == "child_prepared" and is_session_id(line.agent_id):
                        named[line.agent_id] = True
            for child, is_recent in named.items():
                owner = self._root_of(child)
                if (owner == root_id or (owner is None and is_recent)) and child not in seen:
                    found.append(child)
                    seen.add(child)
        return found[1:]

    def _root_of(self, session_id: str) -> str | None:
        """None if the journal's first line is missing or unreadable."""
        first = next(self._chunks(self._journal(session_id)), b"").lstrip().partition(b"\n")[0]
        return (head.root or session_id) if (head := read_head(first)) else None

    def _remove_home(self, root_id: str) -> None:
        home = self._home(root_id)
        self._remove(*(f"{home}/{name}" for name in self._names(home)))
        with suppress(FileNotFoundError):
            self._disk.sync_folder(home)
        with suppress(OSError):  # Whoever has just put a file there will find the tombstone, and remove both.
            self._disk.remove_folder(home)

    # Files

    def _journal(self, session_id: str) -> str:
        return f"{self._folder}/{session_id}.jsonl"

    def _names(self, folder: str) -> list[str]:
        try:
            return self._disk.names(folder)
        except FileNotFoundError:
            return []

    def _remove(self, *paths: str) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                self._disk.remove(path)

    def _chunks(self, path: str) -> Iterator[bytes]:
        with suppress(FileNotFoundError):
            descriptor, offset = self._disk.open(path, os.O_RDONLY), 0
            try:
                while chunk := read_lines(self._disk, descriptor, offset):
                    offset += len(chunk)
                    yield chunk.removeprefix(b"\xef\xbb\xbf")
            finally:
                self._disk.close(descriptor)

    def _read(self, path: str) -> bytes | None:
        try:
            descriptor = self._disk.open(path, os.O_RDONLY)
        except FileNotFoundError:
            return None
        try:
            return self._disk.read(descriptor, self._disk.stat(descriptor).st_size, 0)
        finally:
            self._disk.close(descriptor)

    def _write(self, path: str, draft: str, content: bytes, durable: bool) -> None:
        """Replace a file in one step."""
        disk, written = self._disk, 0
        descriptor = disk.open(draft, os.O_WRONLY | os.O_CREAT)
        try:
            disk.truncate(descriptor, 0)
            while written < len(content):
                written += disk.append(descriptor, content[written : written + 16 * CHUNK])
            if durable:
                disk.sync(descriptor)
            disk.rename(draft, path)
        except OSError:
            self._remove(draft)
            raise
        finally:
            disk.close(descriptor)
        if durable:
            disk.sync_folder(os.path.dirname(path))


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content, 1).to_bytes(4)  # Starting from 1, so that a file of zeros fails.
