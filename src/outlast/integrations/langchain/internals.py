"""What the plug-in reads from a node's config, for which LangGraph has no public way."""

import importlib
from functools import cache, partial

from outlast.integrations.versions import require

CHECKPOINTER = "__pregel_checkpointer"
DURABILITY = "__pregel_durability"
RESUME_MAP = "__pregel_resume_map"
RUNTIME = "__pregel_runtime"
SCRATCHPAD = "__pregel_scratchpad"
TASK_ID = "__pregel_task_id"
CHECKPOINT_MAP = "checkpoint_map"
INTERRUPT = "__interrupt__"


@cache
def check() -> None:
    def names(module: str) -> dict[str, object]:
        return vars(importlib.import_module(f"langgraph._internal.{module}"))

    def is_in_use(key: str) -> bool:
        return key in names("_constants").values()

    keys = (CHECKPOINTER, DURABILITY, RESUME_MAP, RUNTIME, SCRATCHPAD, TASK_ID, CHECKPOINT_MAP, INTERRUPT)
    require("langgraph", {key: partial(is_in_use, key) for key in keys})
    require(
        "langgraph",
        {"get_null_resume": lambda: "get_null_resume" in names("_scratchpad")["PregelScratchpad"].__annotations__},
    )
