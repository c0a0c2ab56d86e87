"""The guard for LangChain's `create_agent`, and for a `ToolNode` in a graph of your own."""

from outlast.integrations.versions import cannot_import

try:
    from outlast.integrations.langchain.middleware import GuardMiddleware
except ImportError as error:
    raise cannot_import("langchain", "langchain", error) from error

__all__ = ["GuardMiddleware"]
