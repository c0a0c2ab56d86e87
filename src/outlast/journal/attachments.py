"""Attachments as blobs. A journal's line holds a reference, and the bytes are loaded for whoever needs them."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from outlast.errors import JournalDamaged
from outlast.journal.store import Store
from outlast.messages import Attachment, Text, as_reference

T = TypeVar("T")
MARK = b'"attachment"'
"""A line without these bytes has no attachment, and looking for them is cheaper than looking through its event."""


def replaced(value: T, change: Callable[[Attachment], Attachment | Text]) -> T:
    """An event, a message or a state with each of its attachments changed. The same object, if none was."""
    anything: Any = value
    if isinstance(value, Attachment):
        anything = change(value)
    elif isinstance(value, tuple | list):
        if changes := _changes(enumerate(value), change):
            anything = type(value)(changes.get(index, item) for index, item in enumerate(value))
    elif isinstance(value, dict):
        anything = value | changes if (changes := _changes(value.items(), change)) else value
    elif isinstance(value, Struct):
        fields = ((name, getattr(value, name)) for name in value.__struct_fields__ if name != "arguments")
        anything = replace(value, **changes) if (changes := _changes(fields, change)) else value
    result: T = anything
    return result


def _changes(items: Iterable[tuple[Any, Any]], change: Callable[[Attachment], Attachment | Text]) -> dict[Any, Any]:
    nested = ((key, old) for key, old in items if isinstance(old, (tuple, list, dict, Struct)))
    return {key: new for key, old in nested if (new := replaced(old, change)) is not old}


def within(value: object) -> list[Attachment]:
    found: list[Attachment] = []

    def note(attachment: Attachment) -> Attachment:
        found.append(attachment)
        return attachment

    replaced(value, note)
    return found


def set_apart(event: T, blobs: dict[str, bytes]) -> T:
    """The event as its line holds it. The bytes that must be stored before that line are added to `blobs`."""

    def refer(attachment: Attachment) -> Attachment:
        if (reference := as_reference(attachment)).blob and not attachment.blob:
            blobs[reference.blob.name] = attachment.data
        return reference

    return replaced(event, refer)


async def fetch(store: Store, root_id: str, attachment: Attachment) -> bytes:
    """The bytes of an attachment from any journal of this root's tree, whether it is a reference or not."""
    if attachment.blob is None:
        return attachment.data
    data = await store.get_blob(root_id, attachment.blob.name)
    if data is None:
        raise JournalDamaged(
            f"The attachment {attachment.blob.name} of {store.locate(root_id)} is missing. Nothing was changed. "
            "Restore it from a backup, or make a session without it with `outlast salvage`."
        )
    return data


async def load(store: Store, root_id: str, some: Iterable[Attachment]) -> set[str]:
    """Give the references their bytes, in place, so that whatever shares one has them. Returns the blobs' names."""
    loaded: dict[str, bytes] = {}
    for attachment in some:
        if blob := attachment.blob:
            loaded[blob.name] = loaded.get(blob.name) or await fetch(store, root_id, attachment)
            force_setattr(attachment, "data", loaded[blob.name])
            force_setattr(attachment, "blob", None)
    return set(loaded)
