"""The LangGraph demo's agent: checkout.py start|resume [--guard]. Its model is a script."""

import os
import sys
import time
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite import SqliteSaver
from langsmith import tracing_context

from outlast.integrations.langchain import GuardMiddleware


def charge(order: int, dollars: int) -> str:
    """Charge the customer's card for an order."""
    with open("bank.txt", "a") as bank:
        print(f"charge {order} ${dollars}", file=bank)
    print(f"Charging ${dollars} for order {order}...", flush=True)
    if os.environ.get("KILL_AT") == "charge":  # Tell the demo that the moment for its kill has come.
        Path("ready").touch()
        time.sleep(60)
    return f"Charged ${dollars}."


class ScriptedChatModel(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **options: Any) -> "ScriptedChatModel":
        return self

    def _generate(self, messages: list[BaseMessage], *arguments: Any, **options: Any) -> ChatResult:
        if isinstance(messages[-1], ToolMessage):
            reply = AIMessage(f"Order 1001 is paid. {messages[-1].text}")
        else:
            reply = AIMessage(
                "", tool_calls=[{"id": "call_1", "name": "charge", "args": {"order": 1001, "dollars": 25}}]
            )
        return ChatResult(generations=[ChatGeneration(message=reply)])


def main(action: str, *flags: str) -> None:
    with SqliteSaver.from_conn_string("checkpoints.db") as checkpointer, tracing_context(enabled=False):
        middleware = [GuardMiddleware()] if "--guard" in flags else []
        agent: Any = create_agent(ScriptedChatModel(), [charge], checkpointer=checkpointer, middleware=middleware)
        prompt = {"messages": [("user", "Charge order 1001.")]} if action == "start" else None
        state = agent.invoke(prompt, {"configurable": {"thread_id": "order-1001"}}, durability="sync")
    if interrupts := state.get("__interrupt__"):
        print(f"Interrupted: {interrupts[0].value['message']}")
    else:
        print(state["messages"][-1].text)


if __name__ == "__main__":
    main(*sys.argv[1:])
