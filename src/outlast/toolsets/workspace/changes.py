"""Changing one file in one step, with a record by which the change can be verified and taken back."""

import asyncio
import fcntl
import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from outlast.errors import OutlastError, ToolError
from outlast.journal.disk import Disk
from outlast.toolsets.scratch import Scratch
from outlast.toolsets.workspace import files


class FileChange(NamedTuple):
    """It is durable in the attempt's scratch folder before anything in the workspace is touched."""

    file: str
    before: str | None
    """The hash of the old content, which is also the name of its blob. None if the file is new."""
    after: str
    new_folders: list[str]
    """Those that are made for it, the innermost first."""


def change(scratch: Scratch, folder: Path, path: str, new_content: Callable[[bytes | None], bytes]) -> None:
    """Blocks. `new_content` gets the old content, if there is any."""
    with files.refusing(path), _locked(folder):
        file = files.Boundary(folder, scratch.store_folder).resolve(path)
        new = new_content(old := files.read(file, path))
        if old is not None and not os.access(file, os.W_OK):
            raise ToolError(f"{path} is read-only.")
        if len(new) > files.LARGEST_BYTES:
            raise ToolError(f"{path} would have {len(new):,} bytes, and the limit is {files.LARGEST_BYTES:,}.")
        missing = [str(parent) for parent in takewhile(lambda parent: not parent.exists(), file.parents)]
        record = FileChange(str(file), None if old is None else _keep(scratch, old), _hash(new), missing)
        _write_durably(scratch.folder / "change.draft", json.dumps(record).encode())
        os.replace(scratch.folder / "change.draft", scratch.folder / "change")
        Disk().sync_folder(str(scratch.folder))
        file.parent.mkdir(parents=True, exist_ok=True)
        replace(file, new)
    for changed in (file, *map(Path, missing)):  # A failure here is no proof that nothing has changed.
        Disk().sync_folder(str(changed.parent))


def _keep(scratch: Scratch, content: bytes) -> str:
    async def put() -> str:
        return await scratch.put_blob(content)

    try:
        return asyncio.run(put())
    except OutlastError as error:
        raise ToolError(f"The file was not changed, because its old content could not be stored. {error}") from error


def recorded(scratch_folder: Path) -> FileChange | None:
    """None if the attempt stopped before it touched anything."""
    try:
        return FileChange(*json.loads((scratch_folder / "change").read_bytes()))
    except FileNotFoundError:
        return None


def has_landed(scratch: Scratch, folder: Path) -> bool | None:
    """For an attempt that was interrupted. None if someone has changed the file since."""
    with _locked(folder):
        if (record := recorded(scratch.folder)) is None:
            return False
        _draft_of(file := Path(record.file)).unlink(missing_ok=True)
        return {record.before: False, record.after: True}.get(hash_of(file))


def hash_of(file: Path) -> str | None:
    """None if there is no such file. It is empty for what no tool can have left there, such as a link."""
    try:
        content = files.read(file, file.name)
    except (OSError, ToolError):
        return ""
    return "" if os.path.realpath(file) != str(file) else None if content is None else _hash(content)


def replace(file: Path, content: bytes) -> None:
    draft = _draft_of(file)
    try:
        draft.unlink(missing_ok=True)
        _write_durably(draft, content, like=file.stat() if file.exists() else None)
        os.replace(draft, file)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise


def _write_durably(file: Path, content: bytes, like: os.stat_result | None = None) -> None:
    with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if like else 0o666), "wb") as opened:
        opened.write(content)
        opened.flush()
        if like:
            with suppress(PermissionError):
                os.fchown(opened.fileno(), like.st_uid, like.st_gid)
            os.fchmod(opened.fileno(), stat.S_IMODE(like.st_mode))
        os.fsync(opened.fileno())


def _draft_of(file: Path) -> Path:
    return file.with_name(f".outlast-{_hash(os.fsencode(file.name))[:16]}.draft")


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """So that two agents which edit one file at once lose neither edit."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
