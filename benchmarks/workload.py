"""What every runtime is given: the same tools and the same script. Importing this turns their telemetry off."""

import asyncio
import importlib
import os
import time

os.environ.update(
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    PYDANTIC_AI_NO_BANNER="1",
    DO_NOT_TRACK="1",
    OTEL_SDK_DISABLED="true",
    NO_PROXY="127.0.0.1",
    no_proxy="127.0.0.1",
)
STOP = 999_999


class Run:
    """How long the current speed run may go on, and the CPU clock at each of its tool calls."""

    steps = 0
    deadline = float("inf")
    stamps = ()

    @classmethod
    def begin(cls, steps, seconds=float("inf")):
        cls.steps, cls.deadline, cls.stamps = steps, time.perf_counter() + seconds, []


async def noop(i: int) -> str:
    """Do nothing and return 1 KB."""
    Run.stamps.append(time.process_time())
    last = i >= Run.steps or time.perf_counter() > Run.deadline
    return f"{STOP if last else i:06d}" + os.urandom(509).hex()


def next_step(last_result):
    """The speed script, which reads only the last result: the number of the next call, or None for the answer."""
    done = int(last_result[:6]) if last_result else 0
    return None if done == STOP else done + 1


async def lookup() -> str:
    """Look up the order."""
    return "order found"


async def charge(item: str, slow: bool) -> str:
    """Charge the customer for an item."""
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(item + "\n")
    if slow:
        await asyncio.sleep(float(os.environ["CHARGE_SLEEP"]))
    return f"charged {item}"


def is_database(store):
    return str(store).startswith("postgresql://")


def adapter(peer):
    """'langgraph:delta' gives the module adapters.langgraph_ and 'delta'."""
    name, _, variant = peer.partition(":")
    return importlib.import_module(f"adapters.{name}_"), variant
