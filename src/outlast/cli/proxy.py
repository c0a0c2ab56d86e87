"""`outlast mcp-proxy`."""

import asyncio
import os
import re
from functools import partial
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
import typer

from outlast.cli.options import StoreOption, load_object
from outlast.core.text import digest
from outlast.errors import OutlastError, UsageError
from outlast.guard import Guard
from outlast.toolsets.mcp.messages import NotSent
from outlast.toolsets.mcp.options import JsonOptions, read_json, with_error_types
from outlast.toolsets.tool import ToolOptions

_CONNECT_SECONDS = 30

app = typer.Typer()


@app.command("mcp-proxy", context_settings={"allow_interspersed_args": False})
def mcp_proxy(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND", help="The command that starts the server.")
    ] = None,
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help="The server's HTTP address.")] = None,
    header: Annotated[
        list[str] | None, typer.Option("--header", metavar="'NAME: VALUE'", help="Send this header to --url.")
    ] = None,
    scope: Annotated[
        str | None, typer.Option("--scope", metavar="S", help="Compare all calls within this one scope.")
    ] = None,
    policy: Annotated[
        str | None, typer.Option("--policy", metavar="FILE", help="A JSON file that maps tool names to their options.")
    ] = None,
    trust_hints: Annotated[
        bool, typer.Option("--trust-hints", help="Believe a server that calls a tool read-only or idempotent.")
    ] = False,
    elicit: Annotated[bool, typer.Option(help="Let the client's user decide about a held call.")] = True,
    store: StoreOption = None,
) -> None:
    """Stand between an MCP client and a server, and hold any tool call that may repeat an earlier one.

    The client talks to the proxy over standard input and output. It guards tool calls, and passes the rest on.

    If a person's or verify's output breaks the tool's schema, the model gets an error that says the call took effect.
    """
    from outlast.proxy.calls import ProxySettings
    from outlast.proxy.relay import Relay
    from outlast.toolsets.mcp.stdio import StdioClient

    connect: Any
    if url and not command:
        from outlast.toolsets.mcp.http import HttpClient

        if not re.match(r"https?://[^/?#]", url):
            raise UsageError("--url must start with http:// or https:// and a host.")
        connect = partial(HttpClient, url=url, headers=dict(map(_header, header or ())), timeout=_CONNECT_SECONDS)
        name = str(urlsplit(url).hostname)
    elif command and not (url or header):
        connect, name = partial(StdioClient, command=command), os.path.basename(command[0])
    else:
        raise UsageError("Give either the server's command after --, or --url with any --header.")
    if scope == "":
        raise UsageError("--scope is empty. Give it a name, or leave it out.")
    # Arguments and URLs may hold secrets, so the journal gets only a digest of them.
    server, conversation = f"mcp-{name}-{digest(url, command)[:8]}", os.environ.get("CLAUDE_CODE_SESSION_ID")
    settings = ProxySettings(_read_policy(policy) if policy else {}, scope, server, conversation, trust_hints, elicit)
    guard = Guard(store, tools=settings.policy)

    async def serve() -> bool:
        try:
            return await Relay(guard, name, connect, settings).run()
        except NotSent as error:
            raise UsageError(f"Cannot start the MCP server: {error}.") from None

    if not asyncio.run(serve()):
        raise OutlastError("The MCP server has ended.")


def _header(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([\w!#$%&'*+.^`|~-]+): *([ -~]*?) *", text, re.ASCII)):
        raise UsageError("Each --header has the form 'Name: value', in printable ASCII.")
    return match[1], match[2]


def _read_policy(path: str) -> dict[str, ToolOptions]:
    document = read_json(path)
    if not isinstance(document, dict) or not all(isinstance(options, dict) for options in document.values()):
        raise UsageError(f'{path} must map tool names to options, as in {{"refund": {{"identity": ["order"]}}}}.')
    policy: dict[str, Any] = {}
    for name, options in document.items():
        functions = {key: options[key] for key in ("verify", "approval") if isinstance(options.get(key), str)}
        try:
            plain = msgspec.convert({key: options[key] for key in options.keys() - functions.keys()}, JsonOptions)
        except ValueError as error:
            raise UsageError(f"{path}, tool {name!r}: {error}.") from error
        loaded = {key: load_object(spec) for key, spec in functions.items()}
        policy[name] = with_error_types(msgspec.to_builtins(plain)) | loaded
    return policy
