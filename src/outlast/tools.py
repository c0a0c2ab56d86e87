"""Ready-made tools: those of a working directory, and two that let a model wait without holding a process."""

from typing import Annotated

from pydantic import Field

from outlast.core.values import Restored
from outlast.toolsets.context import ToolContext
from outlast.toolsets.tool import tool
from outlast.toolsets.workspace.tools import Workspace

__all__ = ["Restored", "Workspace", "ask_user", "sleep"]


@tool(resumable=True)
async def sleep(seconds: Annotated[float, Field(ge=0, le=366 * 86_400)], ctx: ToolContext) -> str:
    """Wait, and then go on. Use it to check on something later.

    Args:
        seconds: How long to wait.
    """
    await ctx.sleep("sleep", seconds)
    return f"{seconds:.10g} seconds have passed."


@tool(resumable=True)
async def ask_user(question: Annotated[str, Field(min_length=1)], ctx: ToolContext) -> str:
    """Ask the user a question, and wait for the answer.

    Args:
        question: What you need to know, in words that the user will understand.
    """
    return await ctx.ask("question", question)
