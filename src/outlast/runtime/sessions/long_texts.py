"""The long prompts and results of a large history. Its snapshot points to them in the journal, and keeps no copy."""

from collections.abc import AsyncIterator, Iterator

import msgspec
from msgspec.structs import force_setattr, replace

from outlast.core.state.session import State
from outlast.journal import Store
from outlast.messages import AssistantMessage

_LONG = 128
_texts = msgspec.json.Decoder(str)

Taken = list[tuple[int, int, str]]
"""Each text, after the index and the `seq` of its message."""


class Places(msgspec.Struct, array_like=True):
    start: int
    """How far back in the journal they were looked for."""
    spans: list[tuple[int, int, int]] = []
    """The offset and the length of a text's JSON, and the index of its message, in the journal's order."""
    others: list[tuple[int, str]] = []
    """The texts that no recent line holds as they are, such as those that were cut short."""


def length(taken: Taken) -> int:
    return sum(len(text) for _, _, text in taken)


def take_out(state: State, at_least: int) -> tuple[State, Taken]:
    """A shallow copy without its long texts, if they come to this many characters."""
    taken = [
        (index, message.seq, message.content)
        for index, message in enumerate(state.history.messages)
        if not isinstance(message, AssistantMessage)
        and isinstance(message.content, str)
        and len(message.content) >= _LONG
    ]
    if not taken or length(taken) < at_least:
        return state, []
    messages = list(state.history.messages)
    for index, _, _ in taken:
        messages[index] = replace(messages[index], content="")
    return replace(state, history=replace(state.history, messages=messages)), taken


async def locate(store: Store, session_id: str, taken: Taken, size: int, last_seq: int) -> Places:
    """It looks back no further than twice their length, so that reading them never costs more than that."""
    places = Places(max(0, size - 2 * length(taken)))
    lines = [
        (offset, chunk, *bounds)
        async for offset, chunk in _chunks(store, session_id, places.start, size)
        for bounds in _lines(chunk)
    ]
    for index, seq, text in taken:
        number, encoded = len(lines) - 1 - (last_seq - seq), msgspec.json.encode(text)
        offset, chunk, start, end = lines[number] if number >= 0 else (0, b"", 0, 0)
        if (at := chunk.find(encoded[:16], start, end)) >= 0 and chunk.startswith(encoded, at):
            places.spans.append((offset + at, len(encoded), index))
        else:
            places.others.append((index, text))
    places.spans.sort()
    return places


async def put_back(store: Store, session_id: str, state: State, places: Places, size: int) -> None:
    """Into a state that has just been unpacked."""
    messages, spans = state.history.messages, places.spans[::-1]
    for index, text in places.others:
        force_setattr(messages[index], "content", text)
    async for offset, chunk in _chunks(store, session_id, spans[-1][0] if spans else size, size):
        while spans and spans[-1][0] < offset + len(chunk):
            at, count, index = spans.pop()
            force_setattr(messages[index], "content", _texts.decode(chunk[at - offset : at - offset + count]))
    if spans:
        raise ValueError("The journal is shorter than its snapshot.")


async def _chunks(store: Store, session_id: str, offset: int, end: int) -> AsyncIterator[tuple[int, bytes]]:
    while offset < end and (chunk := await store.read(session_id, offset)):
        yield offset, chunk[: end - offset]
        offset += len(chunk)


def _lines(chunk: bytes) -> Iterator[tuple[int, int]]:
    start = 0
    while end := chunk.find(b"\n", start) + 1:
        yield start, end
        start = end
