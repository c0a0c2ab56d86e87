"""Events as lines, and a journal's bytes as events."""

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
from outlast.journal.data import Snapshots, is_deleted, read_line
from outlast.journal.store import Store
from outlast.journal.summary import parse, read_head

E = TypeVar("E", bound=ev.Event)
_encoder = msgspec.json.Encoder()
decoder: msgspec.json.Decoder[ev.Event] = msgspec.json.Decoder(ev.Stored)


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


class _NewerMail(msgspec.Struct, tag_field="type", tag="mail"):
    """Mail that needs a format above 1. An older reader refuses this type, where it would ignore a new field."""

    format: int
    event: ev.Posted


_mail_decoder: msgspec.json.Decoder[ev.Posted | _NewerMail] = msgspec.json.Decoder(ev.Posted | _NewerMail)


def encode(event: ev.Event) -> bytes:
    """Raises `UnicodeEncodeError` for a lone surrogate, which is cheaper than looking for one."""
    return _encoder.encode(event) + b"\n"


def scrubbed(event: E) -> E:
    return msgspec.convert(scrub(msgspec.to_builtins(event)), type(event))


def encode_mail(mail: ev.Posted) -> bytes:
    return _encoder.encode(_NewerMail(mail.needs_format, mail) if mail.needs_format > 1 else mail)


def decode_mail(item: bytes, root_id: str) -> ev.Posted:
    check_format(item, f"An item in the inbox of session {root_id}")
    try:
        mail = _mail_decoder.decode(item)
    except (ValueError, RecursionError) as error:
        raise JournalDamaged(
            f"An item in the inbox of session {root_id} is damaged: {error}. "
            "Nothing was changed. `outlast salvage` makes a working session without it."
        ) from error
    return mail.event if isinstance(mail, _NewerMail) else mail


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


def decode(chunk: bytes, where: str, lines_before: int) -> Iterator[tuple[int, ev.Event]]:
    """Each event with its line number."""
    with suppress(ValueError, RecursionError):
        events = decoder.decode_lines(chunk)
        if len(events) == chunk.count(b"\n") and not (b'"format"' in chunk and any(map(_is_newer, events))):
            return enumerate(events, lines_before + 1)
    return _decode_each(chunk, where, lines_before)


def _is_newer(event: ev.Event) -> bool:
    return getattr(event, "format", 1) > ev.FORMAT


def _decode_each(chunk: bytes, where: str, lines_before: int) -> Iterator[tuple[int, ev.Event]]:
    """Slower, but it steps over blank lines and can name a bad one."""
    for number, line in enumerate(split(chunk), lines_before + 1):
        if not line.strip():
            continue
        check_format(line, f"{where}, line {number},")
        try:
            event = decoder.decode(line)
        except (ValueError, RecursionError) as error:
            raise damaged(where, number, error) from error
        yield number, event


async def chunks(store: Store, session_id: str, offset: int = 0) -> AsyncIterator[bytes]:
    while chunk := await store.read(session_id, offset):
        offset += len(chunk)
        yield chunk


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
    where, root_id, next_look = store.locate(session_id), None, time.monotonic() + _DELETION_LOOK_SECONDS
    seq, offset, lines = start or await _seek(store, session_id, after)
    while True:
        async for chunk in chunks(store, session_id, offset):
            loading = attachments and MARK in chunk
            for number, event in decode(chunk, where, lines):
                if event.seq != seq:
                    raise damaged(where, number, f"seq is {event.seq} where {seq} belongs")
                if seq > after:
                    if loading and (found := within(event)):
                        root_id = root_id or await _root_of(store, session_id)
                        await load(store, root_id, found)
                    yield event
                follow, seq = follow and not isinstance(event, ev.SessionEnd), seq + 1
            offset, lines = offset + len(chunk), lines + chunk.count(b"\n")
        if not follow:
            return
        if offset and time.monotonic() >= next_look:
            next_look = time.monotonic() + _DELETION_LOOK_SECONDS
            if await is_deleted(store, session_id):  # Its tombstone is shorter than what has been read.
                yield ev.SessionEnd("ended", "deleted", seq=seq, ts=datetime.now(UTC))
                return
        await store.wait(session_id, offset)


async def _root_of(store: Store, session_id: str) -> str:
    head = read_head((await store.read(session_id)).removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0])
    return (head and head.root) or session_id


async def _seek(store: Store, session_id: str, seq: int) -> Place:
    """A line not far before this event, by binary search. Its line number is taken to be its `seq`."""
    place, step, growing = FIRST_LINE, _NEAR_BYTES, True
    while seq > _NEAR_EVENTS and step >= _NEAR_BYTES and isinstance(store, Snapshots):
        probe = place.offset + step
        probe += len(await read_line(store, session_id, probe))  # The rest of the line that it fell into.
        event = parse(await read_line(store, session_id, probe), decoder)
        if event and place.seq < event.seq <= seq:
            place = Place(event.seq, probe, event.seq - 1)
        else:
            growing = False
        step = step * 2 if growing else step // 2
    return place
