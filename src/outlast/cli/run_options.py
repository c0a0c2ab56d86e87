"""The options of the commands that run turns."""

import asyncio
import json
import os
import signal
from typing import Annotated, Any

import typer

from outlast.errors import UsageError
from outlast.runtime.sessions.tenancy import checked_context
from outlast.service.webhooks import Webhook

SessionOption = Annotated[
    str | None,
    typer.Option("--session", "-s", metavar="ID", help="The session to create or continue. Default: a new one."),
]
ContextOption = Annotated[
    str | None, typer.Option("--context", metavar="JSON", help="A JSON object to record with a new session.")
]
WebhookOption = Annotated[
    str | None,
    typer.Option(
        "--webhook", metavar="URL", help="Post here when a person is needed, signed with $OUTLAST_WEBHOOK_SECRET."
    ),
]
DepsOption = Annotated[str | None, typer.Option("--deps", metavar="MODULE:NAME", help="What tools get as ctx.deps.")]


def context_of(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"""--context takes a JSON object, such as '{{"user": "ann"}}': {error}.""") from error
    return checked_context(value)


def webhook_of(url: str | None) -> Webhook | None:
    """The secret is no option, since other users of the machine can read a command line."""
    if url is None:
        return None
    if not (secret := os.environ.get("OUTLAST_WEBHOOK_SECRET", "").strip()):
        raise UsageError("--webhook needs the secret that signs its requests, in OUTLAST_WEBHOOK_SECRET.")
    return Webhook(url, secret)


def stop_on_signal() -> asyncio.Event:
    """An event that SIGTERM or Ctrl-C sets. The same signal again ends the process at once."""
    stop = asyncio.Event()

    def stop_gently(number: signal.Signals) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop_gently, number)
    return stop
