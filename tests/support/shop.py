"""An agent for the server's tests. Its model does what the newest message says: `TOOL ARGUMENT`, or else echoes it.

Its tools work in the folder `$SHOP`: each run is a line of `effects`, and `hold` lasts until the file `go` exists.
"""

import asyncio
import os
from pathlib import Path

from outlast import Agent, Model, ModelError, OutcomeUnknown, ToolCall, Usage, tool
from outlast.messages import Reply, Text, ToolMessage, text_of


def _effect(line):
    with open(Path(os.environ["SHOP"], "effects"), "a") as file:
        file.write(f"{line}\n")


def _released():
    return Path(os.environ["SHOP"], "go").exists()


@tool(approval=True)
def refund(what: str) -> str:
    """Needs approval."""
    _effect(f"refund {what}")
    return f"refunded {what}"


@tool(if_interrupted="ask")
def ship(what: str) -> str:
    """Ends with an unknown outcome."""
    _effect(f"ship {what}")
    raise OutcomeUnknown("the carrier hung up")


async def hold(what: str) -> str:
    """Has its effect, and then lasts."""
    _effect(f"hold {what}")
    while not _released():
        await asyncio.sleep(0.02)
    return f"held {what}"


async def pad(what: str) -> str:
    """Returns that many characters."""
    return "x" * int(what)


class Obedient(Model):
    name = "obedient"
    retries = 0

    async def reply(self, request, on_text):
        last, usage = request.messages[-1], Usage(100, 10)
        text = text_of(last.content)
        word, _, rest = text.partition(" ")
        if word == "fail" and not _released():
            _effect(text)
            raise ModelError("the provider refused", rest)
        if not isinstance(last, ToolMessage) and word in [spec.name for spec in request.tools]:
            return Reply((ToolCall("c", word, {"message" if word == "clerk" else "what": rest}),), "tool_use", usage)
        on_text("Heard: ")
        while word == "ponder" and not _released():
            await asyncio.sleep(0.02)
            on_text(".")
        on_text(text[:200])
        return Reply((Text(f"Heard: {text[:200]}"),), "end", usage)


clerk = Agent(Obedient(), name="clerk", tools=[refund])
agent = Agent(Obedient(), name="shop", tools=[refund, ship, hold, pad], subagents=[clerk])
