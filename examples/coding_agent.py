"""A coding agent for the current folder. It is `outlast chat --workspace .`, with a few commands that need no approval.

    export OUTLAST_MODEL=anthropic:NAME    # or openai:NAME, or openai-chat:NAME for a local server
    outlast chat -A path/to/coding_agent.py:agent -s work

Ask for something with a long build or test run, and `kill -9` the chat while that runs. The same command then waits for
the build, and the model gets its result. To take back the agent's edits:

    outlast show work                      # lists the checkpoints
    outlast rewind work CHECKPOINT --files
"""

import os
import sys

from outlast import Agent
from outlast.tools import Workspace

MODEL = os.environ.get("OUTLAST_MODEL") or sys.exit(
    "Set OUTLAST_MODEL to anthropic:NAME, openai:NAME or openai-chat:NAME."
)
# Whole commands, since a prefix would also pass `git status; rm -r .`.
HARMLESS = {"git status", "git diff", "git log --oneline", "ls"}

agent = Agent(
    MODEL,
    name="coder",
    instructions="You are a coding agent. Read the code before you change it, and run the tests afterwards.",
    tools=[Workspace(".", approval=lambda arguments: arguments["command"] not in HARMLESS)],
)
