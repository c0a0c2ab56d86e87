"""The file store's summaries, each read from the two ends of a journal. These functions block."""

import os
from datetime import UTC, datetime
from typing import NamedTuple

from outlast.core.ids import is_session_id
from outlast.journal.disk import Disk
from outlast.journal.linefile import is_held, read_lines
from outlast.journal.summary import Head, Summary, last_line, newest_format, read_closing, read_head, summarize

_END_BYTES = 4096
"""More than a closing line ever takes."""
_FIRST_LINE_BYTES = 2**16
"""More than a first line takes with the largest context."""


class Ends(NamedTuple):
    """What the two ends of a journal say."""

    summary: Summary
    root_id: str
    format: int
    has_calls: bool
    """Whether a call may be running."""


def read_summary(disk: Disk, folder: str, session_id: str) -> Summary | None:
    ends = read_ends(disk, folder, session_id, disk.exists(f"{folder}/{session_id}.inbox"))
    return ends.summary if ends else None


def read_ends(disk: Disk, folder: str, session_id: str, mail: bool) -> Ends | None:
    try:
        descriptor = disk.open(f"{folder}/{session_id}.jsonl", os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        stat = disk.stat(descriptor)
        short = stat.st_size <= _END_BYTES
        start = disk.read(descriptor, _END_BYTES, 0).removeprefix(b"\xef\xbb\xbf")
        if not short and b"\n" not in start.lstrip():
            start = disk.read(descriptor, _FIRST_LINE_BYTES, 0).removeprefix(b"\xef\xbb\xbf")
        end = start if short else disk.read(descriptor, _END_BYTES, stat.st_size - _END_BYTES)
        first, ended, others = start.lstrip().partition(b"\n")
        head, closing = read_head(first), read_closing(last_line(end))
        if not head and not ended and stat.st_size < _FIRST_LINE_BYTES:
            if not mail:
                return None  # Its first line was never finished.
            head = Head(agent="")
        root = head.root if head and is_session_id(head.root) else None
        live = not closing and (is_held(disk, f"{folder}/{root}.jsonl") if root else disk.is_locked(descriptor))
        if closing and closing.format > 1:
            format = closing.format
        elif closing or live or short:
            format = newest_format((others if head else start) + (b"" if short else b"\n" + end))
        else:  # After a crash, no closing line repeats a format that was raised on the way.
            format = _newest_format_anywhere(disk, descriptor)
    finally:
        disk.close(descriptor)
    updated = datetime.fromtimestamp(stat.st_mtime, UTC)
    summary = summarize(session_id, head, closing, updated, live=live, mail=mail, format=format)
    return Ends(
        summary, root or session_id, max(format, head.format if head else 1), not closing or bool(closing.running_in)
    )


def is_tombstone(disk: Disk, folder: str, root_id: str) -> bool:
    try:
        descriptor = disk.open(f"{folder}/{root_id}.jsonl", os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        end = disk.read(descriptor, _END_BYTES, max(0, disk.stat(descriptor).st_size - _END_BYTES))
    finally:
        disk.close(descriptor)
    return (closing := read_closing(last_line(end))) is not None and closing.deleted


def _newest_format_anywhere(disk: Disk, descriptor: int) -> int:
    newest, offset = 1, 0
    while chunk := read_lines(disk, descriptor, offset):
        newest, offset = max(newest, newest_format(chunk)), offset + len(chunk)
    return newest
