"""The store's folder in memory, which knows what is durable and what a power cut may take."""

import asyncio
import errno
import itertools
import json
import os
import zlib
from contextlib import suppress
from random import Random
from types import SimpleNamespace

from outlast.journal.disk import Disk, FileSignature
from tests.simulation.database import SimulatedDatabase
from tests.simulation.loop import Killed, current

FOLDER = "/store"


class File:
    def __init__(self):
        self.data = bytearray()
        self.durable = b""
        self.floor = 0
        """Its least size since the last sync."""
        self.locked_by, self.modified = None, 0


class Watcher:
    """Is told of each change to a journal. This one only traces them, and the journal oracle takes its place."""

    def __init__(self, trace):
        self._trace, self._sizes = trace, {}

    def creating(self, session_id):
        pass

    def writing(self, session_id, size):
        pass

    def durable(self, session_id, data):
        for line in data[self._sizes.get(session_id, 0) :].splitlines():
            self._trace(session_id, line)
        self._sizes[session_id] = len(data)


class SimulatedDisk(Disk):
    def __init__(self, world):
        self._world, self._random, self.watcher = world, world.random, Watcher(world.trace)
        self.files, self._durable_files = {}, {}
        self._folder_changes = []
        self.descriptors = {}
        self._numbers = itertools.count(3)
        self.full_until = 0.0
        self.appends = 0
        self._database, self._boots, self._folder_version = SimulatedDatabase(), 0, 0

    # What happens to it

    def drop(self, process):
        for descriptor in [number for number, entry in self.descriptors.items() if entry[2] is process]:
            self._release(descriptor)

    def lose_power(self):
        """Any subset of the folder's unsynced changes survives, and any prefix of each file's unsynced bytes."""
        random, count = self._random, self._world.count
        for change in self._folder_changes:
            if random.random() < 0.5:
                _apply(self._durable_files, change)
            else:
                count("disk: folder change lost")
        self.files, self._folder_changes = dict(self._durable_files), []
        for file in self.files.values():
            if file.data != file.durable and random.random() < 0.6:
                count("disk: unsynced bytes torn")
                size = random.choice((random.randint(file.floor, len(file.data)), max(file.floor, len(file.data) - 1)))
                kept = bytes(file.data[:size])
                file.durable = kept.ljust(len(file.data), b"\0") if random.random() < 0.2 else kept
            elif file.data != file.durable:
                count("disk: unsynced bytes dropped")
            file.data, file.floor = bytearray(file.durable), len(file.durable)
        if self._database.lose_power(Random(self.appends)):
            count("disk: index commits lost")
        # The worst case: the folder's times went back just as far, so that only the restart shows the loss.
        [stamp] = self._database.connection.execute("select stamp from folder").fetchone()
        self._boots, self._folder_version = self._boots + 1, int(stamp.split()[1]) if stamp else 0
        self._show_durable()

    def write_back(self):
        """As the kernel does in time, with what a killed process left unsynced."""
        self._durable_files, self._folder_changes = dict(self.files), []
        for file in self.files.values():
            file.durable, file.floor = bytes(file.data), len(file.data)
            with suppress(ValueError):  # A last record counts even without its line feed.
                json.loads(file.durable.rpartition(b"\n")[2].decode())
                file.durable += b"\n"
        self._show_durable()

    def holder(self, session_id):
        file = self.files.get(f"{FOLDER}/{session_id}.jsonl")
        return self.descriptors[file.locked_by][2] if file and file.locked_by else None

    def _show_durable(self, only=None):
        for path, file in self._durable_files.items():
            if only in (None, file) and path.endswith(".jsonl"):
                self.watcher.durable(_session(path), file.durable)

    def _alive(self):
        if (process := current.get()) is None or process.dead:
            raise Killed
        return process

    def _changing(self, path, size=None):
        self._alive().point()
        self.watcher.writing(_session(path), size)

    def _fail(self, number):
        current.get().troubled = True
        raise OSError(number, os.strerror(number))

    def _change_folder(self, change):
        _apply(self.files, change)
        self._folder_changes.append(change)
        self._folder_version += 1

    def _release(self, descriptor):
        file = self.descriptors.pop(descriptor)[0]
        if file.locked_by == descriptor:
            file.locked_by = None

    def _file(self, descriptor):
        self._alive()
        return self.descriptors[descriptor][0]

    # The system calls

    async def offload(self, function, *args, **_):
        loop, random = asyncio.get_running_loop(), self._random
        future = loop.create_future()

        def settle(method, value):
            if not future.cancelled():
                method(value)

        def work():  # Like a thread, it runs even if its caller was cancelled.
            try:
                outcome = future.set_result, function(*args)
            except Exception as error:
                outcome = future.set_exception, error
            loop.call_later(random.choice((0, 0, 0.001, 0.004)), settle, *outcome)

        loop.call_later(0.25 if self._world.fault("disk: slow") else random.choice((0, 0.001, 0.002)), work)
        return await future

    def open(self, path, flags):
        process = self._alive()
        if path not in self.files:
            if not flags & os.O_CREAT:
                raise FileNotFoundError(errno.ENOENT, "No such file", path)
            process.point()
            self.watcher.creating(_session(path))
            self._change_folder({path: File()})
        if path.endswith(".snapshot"):
            self._world.count("disk: snapshot opened")
        descriptor = next(self._numbers)
        self.descriptors[descriptor] = (self.files[path], path, process)
        return descriptor

    def close(self, descriptor):
        self._alive()
        self._release(descriptor)

    def read(self, descriptor, length, offset):
        return bytes(self._file(descriptor).data[offset : offset + length])

    def append(self, descriptor, data):
        file, world = self._file(descriptor), self._world
        self._changing(self.descriptors[descriptor][1])
        if world.loop.time() < self.full_until:
            self._fail(errno.ENOSPC)
        if world.fault("disk: full"):
            self.full_until = world.loop.time() + self._random.choice((0.01, 0.3, 3.5))
            data = data[: self._random.randint(1, len(data))]
        elif world.fault("disk: short write"):
            data = data[: self._random.randint(1, len(data))]
        file.data += data
        file.modified = world.time().timestamp()
        self.appends += 1
        return len(data)

    def truncate(self, descriptor, size):
        file = self._file(descriptor)
        self._changing(self.descriptors[descriptor][1], size)
        self._world.count("disk: tail cut off")
        del file.data[size:]
        file.floor = min(file.floor, size)

    def sync(self, descriptor):
        file = self._file(descriptor)
        current.get().point(weight=8)
        if self._world.fault("disk: sync failed"):
            self._fail(errno.EIO)
        file.durable, file.floor = bytes(file.data), len(file.data)
        self._show_durable(file)

    def sync_folder(self, path):
        self._alive().point()
        if self._world.fault("disk: folder sync failed"):
            self._fail(errno.EIO)
        if self._folder_changes:
            self._durable_files, self._folder_changes = dict(self.files), []
            self._show_durable()

    def stat(self, descriptor):
        file = self._file(descriptor)
        links = int(file in self.files.values())
        return SimpleNamespace(st_size=len(file.data), st_nlink=links, st_mtime=file.modified)

    def version(self, descriptor):
        """Simulated processes share one store, so it must remember nothing that a real process would forget."""

    def exists(self, path):
        return path in self.files or path == FOLDER

    def names(self, folder):
        return [os.path.basename(path) for path in self.files if os.path.dirname(path) == folder]

    def is_writable(self, folder):
        return True

    def signature(self, path):
        file = self.files.get(path)
        return file and FileSignature(len(file.data), zlib.crc32(file.data + b"%f" % file.modified), 0)

    def stamp(self, folder):
        self._alive()
        return f"{self._boots} {self._folder_version}"

    def touch(self, folder):
        self._folder_version += 1

    def database(self, home):
        return self._database

    def make_folder(self, path):
        raise FileExistsError(errno.EEXIST, "File exists", path)

    def rename(self, source, target):
        self._changing(target, 0)
        self._change_folder({source: None, target: self.files[source]})

    def remove(self, path):
        self._changing(path, 0)
        if path not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file", path)
        self._change_folder({path: None})

    def lock(self, descriptor):
        if self.is_locked(descriptor):
            self._world.count("disk: lock contended")
            return False
        self._file(descriptor).locked_by = descriptor
        return True

    def is_locked(self, descriptor):
        return self._file(descriptor).locked_by not in (None, descriptor)

    def unlock(self, descriptor):
        if (file := self._file(descriptor)).locked_by == descriptor:
            file.locked_by = None


def _apply(files, change):
    for path, file in change.items():
        if file:
            files[path] = file
        else:
            files.pop(path, None)


def _session(path):
    """Whose journal it is, or None for an inbox."""
    return path[len(FOLDER) + 1 : -len(".jsonl")] if path.endswith(".jsonl") else None
