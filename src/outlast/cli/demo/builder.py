"""The demo's coding agent. Its model is a script, and its workspace is the current folder."""

from outlast import Agent, ToolCall
from outlast.messages import ToolMessage, text_of
from outlast.models import Request
from outlast.testing import ScriptedModel
from outlast.tools import Workspace


def report(request: Request) -> str:
    result = request.messages[-1]
    return f"The build says:\n{text_of(result.content).strip()}" if isinstance(result, ToolMessage) else "No result."


agent = Agent(
    ScriptedModel(
        [
            [
                ToolCall("1", "edit_file", {"path": "VERSION", "old": "1.4", "new": "1.5"}),
                ToolCall("2", "shell", {"command": "sh build.sh"}),
            ],
            report,
        ]
    ),
    name="builder",
    tools=[Workspace(".")],
)
