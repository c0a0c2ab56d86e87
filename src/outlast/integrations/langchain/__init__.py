"""The guard for LangChain's `create_agent`, and for a `ToolNode` in a graph of your own."""

from outlast.errors import MissingExtra

try:
    from outlast.integrations.langchain.middleware import GuardMiddleware
except ImportError as error:
    raise MissingExtra("langchain") from error

__all__ = ["GuardMiddleware"]
