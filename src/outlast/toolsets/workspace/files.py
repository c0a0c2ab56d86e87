"""Which files the tools may reach, and how they are read."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outlast.errors import ToolError

LARGEST_BYTES = 32 * 2**20
PAGE_CHARS = 30_000


class Boundary:
    """The folder, without the store's files and git's. Git's name programs to run, which takes an approval."""

    def __init__(self, folder: Path, store_folder: Path) -> None:
        self.folder, self._store = folder, os.stat(store_folder) if store_folder.exists() else None

    def resolve(self, path: str) -> Path:
        """Where a path leads, through any links."""
        if "\0" in path:
            raise ToolError("A path cannot hold a null character.")
        real = Path(os.path.realpath(self.folder / path))
        if not real.is_relative_to(self.folder):
            raise ToolError(f"{path} leads outside the workspace.")
        for place in (real, *real.parents):
            if place != self.folder and place.is_relative_to(self.folder) and self.excludes(place):
                raise ToolError(f"{path} is among the private files of git or Outlast, which are out of reach.")
        if self._is_store(self.folder):
            raise ToolError("The workspace is the store's own folder, which is out of reach.")
        return real

    def excludes(self, place: Path) -> bool:
        return place.name.casefold() == ".git" or self._is_store(place)

    def _is_store(self, place: Path) -> bool:
        with suppress(OSError):  # By its inode, since a file system may ignore case.
            return self._store is not None and os.path.samestat(place.stat(), self._store)
        return False


@contextmanager
def refusing(path: str) -> Iterator[None]:
    """For work that has changed nothing if it fails."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror}.") from error


def read(file: Path, shown: str) -> bytes | None:
    """None if there is no such file."""
    try:
        found = file.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(found.st_mode):
        raise ToolError(f"{shown} is a folder. Use search." if file.is_dir() else f"{shown} is not a regular file.")
    if found.st_size > LARGEST_BYTES:
        raise ToolError(f"{shown} has {found.st_size:,} bytes, and the limit is {LARGEST_BYTES:,}. Use the shell.")
    return file.read_bytes()


def text_of(content: bytes | None, shown: str) -> str:
    """Without its byte order mark."""
    if content is None:
        raise ToolError(f"There is no file {shown}.")
    if b"\0" in content:
        raise ToolError(f"{shown} is not UTF-8 text: its {len(content):,} bytes are binary data, or perhaps UTF-16.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ToolError(f"{shown} is not UTF-8 text, at line {line}. Read or convert it with the shell.") from error


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def page(text: str, offset: int, limit: int) -> str:
    """Whole lines from the `offset`th on, and a note if they are not all."""
    if not text:
        return "[The file is empty.]"
    text = with_line_feeds(text)
    lines = text.removesuffix("\n").split("\n")
    if offset > len(lines):
        raise ToolError(f"The file ends at line {len(lines)}.")
    shown, size = [], 0
    for line in lines[offset - 1 : offset - 1 + limit]:
        if (size := size + len(line) + 1) > PAGE_CHARS:
            break
        shown.append(line)
    if len(shown) == len(lines):
        return text
    if not shown:
        line = lines[offset - 1]
        shown = [f"{line[:PAGE_CHARS]}\n[This line has {len(line):,} characters. The shell can show the rest.]"]
    last = offset + len(shown) - 1
    more = f" Read on with offset={last + 1}." if last < len(lines) else ""
    return "\n".join([*shown, f"[Lines {offset} to {last} of {len(lines)}.{more}]"])
