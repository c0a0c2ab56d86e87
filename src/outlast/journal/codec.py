"""Events as lines, and a journal's bytes as events."""

import asyncio
import codecs
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

import msgspec

from outlast import events as ev
from outlast.core.text import scrub
from outlast.errors import JournalDamaged, JournalTooNew
from outlast.journal.attachments import MARK, load, within
from outlast.journal.data import is_deleted
from outlast.journal.store import Store
from outlast.journal.summary import parse, read_head
from outlast.journal.upgrades import UPGRADES, upgraded

E = TypeVar("E", bound=ev.Event)
_encoder = msgspec.json.Encoder()
decoder: msgspec.json.Decoder[ev.Event] = msgspec.json.Decoder(ev.Stored)
_DEPEND_ON_FORMAT = frozenset({ev.SessionStart, ev.FormatRaised, ev.InFlightEnd, ev.SessionEnd, *UPGRADES})


class Place(NamedTuple):
    """Where an event's line begins."""

    seq: int
    offset: int
    lines_before: int


FIRST_LINE = Place(1, 0, 0)
_DELETION_LOOK_SECONDS = 2.0
_NEAR_BYTES, _NEAR_EVENTS = 2**16, 1000
"""Reading this far costs less than a search would."""


class _Versioned(msgspec.Struct):
    format: int


class _VersionedMail(msgspec.Struct, tag_field="type", tag="mail"):
    """An inbox item with its format, so that an older reader refuses it. Earlier formats also have bare events."""

    format: int
    event: ev.Posted


_mail_decoder: msgspec.json.Decoder[ev.Posted | _VersionedMail] = msgspec.json.Decoder(ev.Posted | _VersionedMail)


def encode(event: ev.Event) -> bytes:
    """Raises `UnicodeEncodeError` for a lone surrogate, which is cheaper than looking for one."""
    return _encoder.encode(event) + b"\n"


def scrubbed(event: E) -> E:
    return msgspec.convert(scrub(msgspec.to_builtins(event)), type(event))


def encode_mail(mail: ev.Posted) -> bytes:
    return _encoder.encode(_VersionedMail(ev.FORMAT, mail))


def decode_mail(item: bytes, root_id: str) -> ev.Posted:
    check_format(item, f"An item in the inbox of session {root_id}")
    try:
        mail = _mail_decoder.decode(item)
    except (ValueError, RecursionError) as error:
        raise JournalDamaged(
            f"An item in the inbox of session {root_id} is damaged: {error}. "
            "Nothing was changed. `outlast salvage` makes a working session without it."
        ) from error
    return mail.event if isinstance(mail, _VersionedMail) else mail


def split(chunk: bytes) -> list[bytes]:
    """The lines of a chunk from `Store.read`."""
    return chunk.removeprefix(codecs.BOM_UTF8).split(b"\n")[:-1]


def damaged(where: str, number: int, problem: object) -> JournalDamaged:
    return JournalDamaged(
        f"{where}, line {number}, is damaged: {problem}. Nothing was changed. "
        "`outlast salvage` makes a working session from what is left."
    )


def too_new(what: str, format: int) -> JournalTooNew:
    return JournalTooNew(
        f"{what} has format {format}, and this Outlast reads formats up to {ev.FORMAT}: upgrade it. "
        "Nothing was changed."
    )


def check_format(line: bytes, what: str) -> None:
    """Raise `JournalTooNew` if the line declares a newer format, whatever else it holds."""
    with suppress(ValueError, RecursionError):
        if (format := msgspec.json.decode(line, type=_Versioned).format) > ev.FORMAT:
            raise too_new(what, format)


def decode_line(line: bytes) -> ev.Event:
    return upgraded(decoder.decode(line))


def decode(chunk: bytes, where: str, lines_before: int) -> Iterator[tuple[int, ev.Event]]:
    """Each event, in the present format, with its line number."""
    with suppress(ValueError, RecursionError):
        events = decoder.decode_lines(chunk)
        places = [at for at, event in enumerate(events) if type(event) in _DEPEND_ON_FORMAT]
        if len(events) == chunk.count(b"\n") and all(getattr(events[at], "format", 1) <= ev.FORMAT for at in places):
            for at in places:
                events[at] = upgraded(events[at])
            return enumerate(events, lines_before + 1)
    return _decode_each(chunk, where, lines_before)


def _decode_each(chunk: bytes, where: str, lines_before: int) -> Iterator[tuple[int, ev.Event]]:
    """Slower, but it steps over blank lines and can name a bad one."""
    for number, line in enumerate(split(chunk), lines_before + 1):
        if not line.strip():
            continue
        check_format(line, f"{where}, line {number},")
        try:
            event = decode_line(line)
        except (ValueError, RecursionError) as error:
            raise damaged(where, number, error) from error
        yield number, event


async def chunks(store: Store, session_id: str, offset: int = 0) -> AsyncIterator[bytes]:
    while chunk := await store.read(session_id, offset):
        offset += len(chunk)
        yield chunk


class Follower:
    """Reads a journal from one line on. Each `read` goes on from where the last one ended."""

    def __init__(self, store: Store, session_id: str, start: Place = FIRST_LINE) -> None:
        self._store, self._id, self.where = store, session_id, store.locate(session_id)
        self.seq, self.offset, self.lines = start.seq - 1, start.offset, start.lines_before
        """The last event given, and the bytes and lines before the chunk in hand."""

    async def read(self, last_line: bytes = b"") -> AsyncIterator[tuple[bytes, Iterator[tuple[int, ev.Event]]]]:
        """Each new chunk, with its events and their line numbers. Take all of those before the next chunk.

        `last_line` is what must come just before. A writer whose sync has failed takes its last lines back.
        """
        async for chunk in chunks(self._store, self._id, self.offset - len(last_line)):
            if not chunk.startswith(last_line):
                break
            new, last_line = chunk[len(last_line) :], b""
            yield new, self._events(new)
            self.offset, self.lines = self.offset + len(new), self.lines + new.count(b"\n")
            await asyncio.sleep(0)
        if last_line:
            raise damaged(self.where, self.lines, "it has changed since it was read")

    def _events(self, chunk: bytes) -> Iterator[tuple[int, ev.Event]]:
        for numbered in decode(chunk, self.where, self.lines):
            if (seq := numbered[1].seq) != self.seq + 1:
                raise damaged(self.where, numbered[0], f"seq is {seq} where {self.seq + 1} belongs")
            self.seq = seq
            yield numbered


async def scan(
    store: Store,
    session_id: str,
    after: int = 0,
    follow: bool = False,
    *,
    attachments: bool = True,
    start: Place | None = None,
) -> AsyncIterator[ev.Event]:
    """The events past `after`, in bounded memory. Following ends with the session.

    Without `attachments`, those that are blobs stay references. `start` is a known line at or before the first wanted.
    """
    root_id, next_look = None, time.monotonic() + _DELETION_LOOK_SECONDS
    follower = Follower(store, session_id, start or await _seek(store, session_id, after))
    while True:
        async for chunk, events in follower.read():
            loading = attachments and MARK in chunk
            for _, event in events:
                if event.seq > after:
                    if loading and (found := within(event)):
                        root_id = root_id or await _root_of(store, session_id)
                        await load(store, root_id, found)
                    yield event
                follow = follow and not isinstance(event, ev.SessionEnd)
        if not follow:
            return
        if follower.offset and time.monotonic() >= next_look:
            next_look = time.monotonic() + _DELETION_LOOK_SECONDS
            if await is_deleted(store, session_id):  # Its tombstone is shorter than what has been read.
                yield ev.SessionEnd("ended", "deleted", seq=follower.seq + 1, ts=datetime.now(UTC))
                return
        await store.wait(session_id, follower.offset)


async def _root_of(store: Store, session_id: str) -> str:
    head = read_head((await store.read(session_id)).removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0])
    return (head and head.root) or session_id


async def _seek(store: Store, session_id: str, seq: int) -> Place:
    """A line not far before this event, by binary search. Its line number is taken to be its `seq`."""
    place, step, growing = FIRST_LINE, _NEAR_BYTES, True
    while seq > _NEAR_EVENTS and step >= _NEAR_BYTES:
        probe = place.offset + step
        probe += len(await store.read_line(session_id, probe))  # The rest of the line that it fell into.
        event = parse(await store.read_line(session_id, probe), decoder)
        if event and place.seq < event.seq <= seq:
            place = Place(event.seq, probe, event.seq - 1)
        else:
            growing = False
        step = step * 2 if growing else step // 2
    return place
