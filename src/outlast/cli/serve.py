"""`outlast serve` and `outlast ui`."""

import asyncio
import os
import signal
import socket
import sys
from typing import Annotated, Any

import typer

from outlast.cli.options import DepsOption, StoreOption, WebhookOption, load_agent, load_object, webhook_of
from outlast.cli.terminal import out, prints_aside
from outlast.errors import OutlastError
from outlast.journal import SessionQuery, open_store

app = typer.Typer()

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]


@app.command()
def serve(
    agents: Annotated[
        list[str],
        typer.Option(
            "--agent", "-A", envvar="OUTLAST_AGENT", metavar="MODULE:NAME", help="An agent to serve. May be repeated."
        ),
    ],
    store: StoreOption = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    deps: DepsOption = None,
    webhook: WebhookOption = None,
    turns: Annotated[int, typer.Option(min=1, help="How many sessions run at once.")] = 64,
    queue: Annotated[int, typer.Option(min=0, help="How many sessions may queue for a slot.")] = 1000,
    grace: Annotated[float, typer.Option(min=0, help="The seconds that running tools get at shutdown.")] = 10,
    fleet: Annotated[bool, typer.Option("--fleet", help="Leave the turns to a fleet's workers.")] = False,
) -> None:
    """Serve agents over HTTP, with the operator's page."""
    loaded = {"agent": [*map(load_agent, agents)], "deps": deps and load_object(deps), "webhook": webhook_of(webhook)}
    _listen(host, port, store, **loaded, turns=turns, queue=queue, grace=grace, fleet=fleet)


@app.command()
def ui(store: StoreOption = None, host: Host = "127.0.0.1", port: Port = 8000) -> None:
    """Serve the operator's page over a store, with no agent code."""
    _listen(host, port, store)


def _listen(host: str, port: int, location: str | None, **options: Any) -> None:
    from outlast.server.app import create_app, new_token  # Imported first, to report a missing extra.

    # isort: split
    import uvicorn

    store = open_store(location)
    asyncio.run(store.sessions(SessionQuery(limit=1)))
    made = None if os.environ.get("OUTLAST_TOKEN", "").strip() else new_token()
    served = create_app(store=store, token=made, **options)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OutlastError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    # Without TCP_NODELAY, each small write waits until the previous one is acknowledged. Connections inherit it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
    out.line(f"Outlast is at {address}{f'#token={made}' if made else ''}")
    # uvicorn raises the signal again after its graceful shutdown.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # The timeout is for a client that has stopped reading. It does not shorten the tools' grace period.
    config = uvicorn.Config(served, log_config=None, log_level="warning", ws="none", timeout_graceful_shutdown=3)
    with prints_aside():
        uvicorn.Server(config).run([listener])
