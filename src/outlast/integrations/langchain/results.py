"""Storing what a LangChain tool returns, and rebuilding it for the call that it answers."""

import base64
from collections.abc import Iterator
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import ParentCommand
from langgraph.types import Command

from outlast.guard.host import RecordedResult
from outlast.integrations.history import CallRef

_TAG = "langgraph_serialized"
_RAISED = "langgraph_raised"
_SERIALIZER = JsonPlusSerializer()


def encode(result: Any, call_id: str) -> Any:
    """Plain text is stored as it is. Anything else is also stored as LangGraph's checkpointers would store it."""
    if isinstance(result, ParentCommand):
        stored = encode(result.args[0], call_id)
        return {**stored, _RAISED: True} if isinstance(stored, dict) else stored
    own = next((message for message in _messages(result) if _id_of(message) == call_id), None)
    text = own.text if isinstance(own, ToolMessage) else str(own["content"]) if own else "The call did run."
    if isinstance(result, ToolMessage) and isinstance(result.content, str) and result.artifact is None:
        return result.content
    try:
        kind, data = _SERIALIZER.dumps_typed(result)
    except TypeError:  # An artifact may be any object. The model never sees it.
        return text
    return {"text": text, _TAG: [call_id, kind, base64.b64encode(data).decode()]}


def decode(recorded: RecordedResult, call: CallRef) -> Any:
    if not (isinstance(recorded.value, dict) and _TAG in recorded.value):
        status = "error" if recorded.is_error else "success"
        return ToolMessage(recorded.text, tool_call_id=call.id, name=call.tool, status=status)
    earlier_id, kind, data = recorded.value[_TAG]
    result = _SERIALIZER.loads_typed((kind, base64.b64decode(data)))
    for message in _messages(result):
        if _id_of(message) == earlier_id:
            (message if isinstance(message, dict) else vars(message)).update(tool_call_id=call.id, id=None)
    return ParentCommand(result) if _RAISED in recorded.value else result


def message_for(recorded: RecordedResult, call: CallRef) -> ToolMessage:
    """Only the part of a recorded result that the model sees."""
    messages = (each for each in _messages(decode(recorded, call)) if isinstance(each, ToolMessage))
    own = next((message for message in messages if message.tool_call_id == call.id), None)
    return own or ToolMessage(recorded.value["text"], tool_call_id=call.id, name=call.tool)


def _id_of(message: Any) -> Any:
    return message["tool_call_id"] if isinstance(message, dict) else message.tool_call_id


def _messages(value: Any) -> Iterator[Any]:
    """The tool messages in a result. A `Command` may hold them as objects or as dicts."""
    match value:
        case ToolMessage() | {"tool_call_id": _, "content": _}:
            yield value
        case ParentCommand():
            yield from _messages(value.args[0])
        case Command():
            yield from _messages(value.update)
        case dict():
            yield from _messages(list(value.values()))
        case list() | tuple():
            for part in value:
                yield from _messages(part)
