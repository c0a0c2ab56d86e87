"""How to change a history that a provider has refused, or would refuse for its size."""

from collections.abc import Iterator
from dataclasses import dataclass

from outlast import events as ev
from outlast.core.prompt.compaction import Cut, plan_cut
from outlast.core.state.history import Load, base64_size, is_image
from outlast.core.state.session import State
from outlast.errors import ModelErrorKind
from outlast.messages import AssistantMessage, Attachment, SizeLimits

Remedy = Cut | ev.AttachmentsDropped | ev.ReasoningDropped

_USABLE = 0.95
"""The share of a limit on bytes that is used. The rest allows for each protocol's own framing."""


@dataclass(frozen=True)
class _Attached:
    place: tuple[int, int]
    bytes: int
    is_image: bool
    is_task: bool
    """Whether it came with a prompt or a message of the open turn."""
    is_seen: bool
    """Whether the model has replied since it came."""


def exceeds(load: Load, limits: SizeLimits, overhead: int) -> bool:
    """Whether a history is too large to send. `overhead` is the bytes of the instructions and tools."""
    return (
        (limits.request_bytes is not None and load.bytes + overhead > limits.request_bytes * _USABLE)
        or (limits.images is not None and load.images > limits.images)
        or (limits.image_bytes is not None and load.largest_image > limits.image_bytes)
    )


def for_error(state: State, root: State, kind: ModelErrorKind) -> Iterator[Remedy]:
    """What may help after an error that is not about bytes or images."""
    if kind == "overflow" and (cut := plan_cut(state, root)):
        yield cut
    if kind == "reasoning" and any(isinstance(m, AssistantMessage) and m.origin for m in state.history.messages):
        yield ev.ReasoningDropped()


def for_limits(state: State, root: State, limits: SizeLimits, overhead: int) -> Iterator[Remedy]:
    """What brings a history within the limits that it exceeds, the least harmful first.

    Each change voids the provider's cache, so old attachments go until half of a limit is free, not one on each step.
    """
    old, recent, unsent = _attachments(state)
    if _alone_too_large(unsent, limits):
        return
    if oversized := [item for item in (*old, *recent) if _is_oversized(item, limits)]:
        yield _dropped(oversized)
    load, room = state.history.load, (limits.request_bytes or 0) * _USABLE - overhead
    excess_bytes = 0 if limits.request_bytes is None else load.bytes - room
    excess_images = 0 if limits.images is None else load.images - limits.images
    to_half = (
        excess_bytes + room / 2 if excess_bytes > 0 else 0,
        excess_images + (limits.images or 0) // 2 if excess_images > 0 else 0,
    )
    if chosen := _enough(old, *to_half):
        yield _dropped(chosen)
    if excess_bytes > 0 and (cut := _cut_for_text(state, root, [*recent, *unsent])) and cut.shrinks(cut.event()):
        yield cut
    if chosen := _enough(recent, excess_bytes, excess_images):
        yield _dropped(chosen)


def for_too_large(state: State, root: State, limits: SizeLimits | None) -> Iterator[Remedy]:
    """What may help after a provider refused a request's size. Its real limit is unknown, so each try halves."""
    old, recent, unsent = _attachments(state)
    if limits and _alone_too_large(unsent, limits):
        return
    if old:
        yield _dropped(old[: (len(old) + 1) // 2])
    if cut := _cut_for_text(state, root, [*recent, *unsent]):
        yield cut
    if recent:
        yield _dropped(recent[: (len(recent) + 1) // 2])


def for_one_attachment(state: State) -> Iterator[Remedy]:
    """What may help after a provider refused one attachment. Those that it has taken before are the least likely."""
    old, recent, unsent = _attachments(state)
    new = [item for item in recent if not item.is_seen]
    if suspects := new if unsent else new or old or recent:
        yield _dropped(suspects[: (len(suspects) + 1) // 2])


def _attachments(state: State) -> tuple[list[_Attached], list[_Attached], list[_Attached]]:
    """The history's attachments in three groups, each in the order in which to drop them.

    The old ones have been seen and are not the task's. The recent ones are new results, and then the task's. The last
    group is what the user has just sent. That is never dropped, since an error is better than an answer without it.
    """
    messages, inputs = state.history.messages, set(state.turn.inputs if state.turn else ())
    last_reply = max((at for at, message in enumerate(messages) if isinstance(message, AssistantMessage)), default=-1)
    found = [
        _Attached((message.seq, index), base64_size(part), is_image(part), message.seq in inputs, at < last_reply)
        for at, message in enumerate(messages)
        if not isinstance(message, AssistantMessage) and not isinstance(message.content, str)
        for index, part in enumerate(message.content)
        if isinstance(part, Attachment)
    ]
    old = [item for item in found if item.is_seen and not item.is_task]
    recent = [item for item in found if item.is_seen == item.is_task]
    unsent = [item for item in found if item.is_task and not item.is_seen]
    return old, sorted(recent, key=lambda item: (item.is_task, -item.bytes)), unsent


def _is_oversized(item: _Attached, limits: SizeLimits) -> bool:
    bounds = (limits.request_bytes, limits.image_bytes if item.is_image else None)
    return any(bound is not None and item.bytes > bound for bound in bounds)


def _alone_too_large(items: list[_Attached], limits: SizeLimits) -> bool:
    """Whether these attachments break a limit by themselves, so that nothing is gained by dropping others."""
    images = [item.bytes for item in items if item.is_image]
    load = Load(bytes=sum(item.bytes for item in items), images=len(images), largest_image=max(images, default=0))
    return exceeds(load, limits, 0)


def _enough(items: list[_Attached], excess_bytes: float, excess_images: int) -> list[_Attached]:
    chosen = []
    for item in items:
        if excess_bytes > 0 or (excess_images > 0 and item.is_image):
            chosen.append(item)
            excess_bytes, excess_images = excess_bytes - item.bytes, excess_images - item.is_image
    return chosen


def _cut_for_text(state: State, root: State, attached: list[_Attached]) -> Cut | None:
    """A compaction, unless attachments make up most of the bytes, when it would lose much and save little."""
    return plan_cut(state, root) if sum(item.bytes for item in attached) < state.history.load.bytes / 2 else None


def _dropped(items: list[_Attached]) -> ev.AttachmentsDropped:
    return ev.AttachmentsDropped(tuple(item.place for item in items))
