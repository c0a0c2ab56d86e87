"""The client's requests about tools. Each call goes through the guard."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from outlast.errors import OutcomeUnknown, OutlastError, UsageError
from outlast.guard import Guard, Held
from outlast.guard.host import Host, HostCall, RecordedResult
from outlast.journal import FileStore
from outlast.proxy import holds
from outlast.toolsets.mcp.client import KEY_FIELD, MCPClient
from outlast.toolsets.mcp.messages import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    META,
    ErrorResult,
    Message,
    NotSent,
    field,
    result_of,
)
from outlast.toolsets.tool import ToolOptions

_CAPABILITIES = f"{META}clientCapabilities"
_OWN = "outlast"
"""Names the proxy's own input request, and marks its `requestState` and its stored results."""
_URL_ELICITATION_REQUIRED = -32042
_MAY_HAVE_RUN = (
    "[unknown] This call may have taken effect ({}). Report it neither as done nor as failed, and do not simply "
    "repeat it."
)
_NO_OUTPUT = "This call did take effect, so do not repeat it. Only its usual output is missing. What is known: {}"

log = logging.getLogger("outlast")


@dataclass(frozen=True)
class ProxySettings:
    policy: Mapping[str, ToolOptions]
    """Options by tool name. Those under `*` apply to every tool."""
    scope: str | None
    server: str
    """Names the server. Two servers may have a tool of the same name, so they never share a scope by default."""
    conversation: str | None
    """For a call that names none."""
    trust_hints: bool
    elicit: bool


class _ServerAsks(Exception):
    """The server wants input before it finishes the call. The client will send the call again with that input."""

    def __init__(self, response: Message) -> None:
        self.response = response


def _error_of(response: Message) -> BaseException | None:
    try:
        result = result_of(response)
    except OutcomeUnknown as error:
        return error
    texts = (field(part, "text") for part in result.get("content") or ())
    return ErrorResult("\n".join(text for text in texts if isinstance(text, str))) if result.get("isError") else None


class Calls:
    """`ask` sends the client an elicitation request, in a session whose client has declared that it takes them."""

    def __init__(self, guard: Guard, upstream: MCPClient, settings: ProxySettings) -> None:
        self._upstream, self._settings = upstream, settings
        self.ask: Callable[[Message], Awaitable[Any]] | None = None
        self._host = Host(guard, passes=[_ServerAsks], encode=lambda r: {_OWN: r["result"]}, error_of=_error_of)

    async def list_tools(self, params: Any) -> Message:
        """The response, without its id. It has every page, so a cursor that never advances traps no client."""
        try:
            response = await self._upstream.list_tools(params if isinstance(params, dict) else {})
        except (NotSent, OutcomeUnknown) as error:
            return {"error": {"code": INTERNAL_ERROR, "message": str(self._upstream.unreachable(error))}}
        if "result" in response and (message := self._policy_problem()):
            log.error("%s", message)
            return {"error": {"code": INTERNAL_ERROR, "message": message}}
        return response

    def _policy_problem(self) -> str | None:
        """A misspelt name in the policy would leave its tool without its options, such as an approval."""
        self._host.known_names.update(self._upstream.tools)
        if missing := self._settings.policy.keys() - self._host.known_names - {"*"}:
            return f"The proxy's policy names {', '.join(sorted(missing))}, but the MCP server has no such tool."
        try:
            for name in self._settings.policy:
                if isinstance(schema := field(self._upstream.tools.get(name), "inputSchema"), dict):
                    self._host.check_arguments(name, schema.copy)
        except UsageError as error:
            return str(error)
        return None

    async def call_tool(self, params: Any) -> Message:
        """The response, without its id."""
        name, arguments = field(params, "name"), field(params, "arguments")
        if not (isinstance(name, str) and name and isinstance(arguments, dict | None)):
            return {"error": {"code": INVALID_PARAMS, "message": "A call needs a name, and an object of arguments."}}
        if self._policy_problem() and "error" in (listed := await self.list_tools({})):
            return _text(params, f"This call was not run. {field(listed, 'error', 'message')}", is_error=True)
        call = self._describe(name, arguments or {}, params.get("_meta"))
        try:
            return await self._run(call, params)
        except _ServerAsks as asks:
            return asks.response
        except OutcomeUnknown as error:
            return _text(params, _MAY_HAVE_RUN.format(str(error).rstrip(".")), is_error=True)
        except Held as held:
            store = self._host.guard.store  # A database's address may hold a password.
            where = f" Its --store is {store.folder}." if isinstance(store, FileStore) else ""
            return _text(params, f"{held}{where}", is_error=True)
        except NotSent as error:
            return _text(params, str(error), is_error=True)
        except OutlastError as error:
            log.error("The call to %s was not sent: %s", name, error)
            return _text(params, f"This call was not run, because Outlast could not record it. {error}", is_error=True)

    def _describe(self, name: str, arguments: Message, meta: Any) -> HostCall:
        settings = self._settings

        def first(*keys: str) -> str | None:
            return next((value for key in keys if isinstance(value := field(meta, key), str) and value), None)

        hints = field(self._upstream.tools.get(name), "annotations") if settings.trust_hints else None
        options = settings.policy.get("*", {})
        declared = options.keys() | settings.policy.get(name, {}).keys()
        if not declared & {"if_interrupted", "verify"}:
            if field(hints, "readOnlyHint") is True:
                options = ToolOptions(read_only=True) | options
            elif field(hints, "idempotentHint") is True:
                options = options | {"if_interrupted": "retry"}
        conversation = first("threadId", "sessionId") or settings.conversation
        scope = settings.scope or "/".join(filter(None, (conversation, settings.server)))
        call_id = first("claudecode/toolUseId", "callId")
        return HostCall(scope, name, arguments, call_id, definition=options, inside=first(KEY_FIELD))

    async def _run(self, call: HostCall, params: Message) -> Message:
        marker, _, pending_id = str(params.get("requestState")).partition(":")
        may_ask = self._settings.elicit
        if marker == _OWN:  # The client has come back with its user's answer, which is not for the server.
            may_ask = may_ask and await self._give(call, pending_id, field(params, "inputResponses", _OWN))
            params = {key: value for key, value in params.items() if key not in ("requestState", "inputResponses")}

        async def send(arguments: Message) -> Message:
            edited = {} if arguments == call.arguments else {"arguments": arguments}
            response = await self._upstream.call_tool(params | edited, Host.context())
            asks = field(response, "result", "resultType") == "input_required"
            if asks or field(response, "error", "code") == _URL_ELICITATION_REQUIRED:
                raise _ServerAsks(response)
            return response

        while True:
            try:
                schema = field(self._upstream.tools.get(call.tool), "outputSchema")
                return _response(params, await self._host.run(call, send), schema)
            except Held as held:
                if may_ask and field(params, "_meta", _CAPABILITIES, "elicitation") is not None:
                    request = {"method": "elicitation/create", "params": holds.form(held.pending)}
                    asking = {"inputRequests": {_OWN: request}, "requestState": f"{_OWN}:{held.pending.id}"}
                    return {"result": {"resultType": "input_required"} | asking}
                if not (may_ask and self.ask):
                    raise
                # Even with no answer here, the call is tried once more: it may have been decided through Outlast.
                may_ask = await self._give(call, held.pending.id, await self.ask(holds.form(held.pending)))

    async def _give(self, call: HostCall, pending_id: str, result: Any) -> bool:
        """Record the user's answer, if there is one."""
        if (answer := holds.answer_in(result)) is not None:
            await self._host.answer(call.scope, pending_id, answer)
        return answer is not None


def _response(params: Message, outcome: Message | RecordedResult, schema: Any) -> Message:
    if not isinstance(outcome, RecordedResult):
        return {"result": result_of(outcome)}
    if isinstance(result := field(outcome.value, _OWN), dict):
        return {"result": _in_era_of(params, result)}
    if (refused := outcome.is_error or outcome.is_notice) or not isinstance(schema, dict):
        return _text(params, outcome.text, refused)
    # A person or `verify` gave this output. A client throws away a success that does not fit the tool's schema.
    for structured in (outcome.value, {"result": outcome.value}):  # The official servers wrap a plain value like this.
        if isinstance(structured, dict) and _fits(structured, schema):
            return {"result": _text(params, outcome.text, False)["result"] | {"structuredContent": structured}}
    return _text(params, _NO_OUTPUT.format(outcome.text), is_error=True)


def _fits(value: Message, schema: Message) -> bool:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    try:
        return Draft202012Validator(schema, registry=Registry()).is_valid(value)  # It fetches no remote `$ref`.
    except Exception:  # The schema itself is at fault.
        return False


def _text(params: Message, text: str, is_error: bool) -> Message:
    return {"result": _in_era_of(params, {"content": [{"type": "text", "text": text}], "isError": is_error})}


def _in_era_of(params: Message, result: Message) -> Message:
    """A client that has no session expects each result to give its type."""
    return result if field(params, "_meta", _CAPABILITIES) is None else {"resultType": "complete"} | result
