"""Tools from MCP servers."""

from outlast.errors import MissingExtra

try:
    from outlast.toolsets.mcp import MCPServer
    from outlast.toolsets.mcp_config import load_servers
    from outlast.toolsets.mcp_options import ErrorResult, NotSent
except ImportError as error:
    raise MissingExtra("mcp") from error

__all__ = ["ErrorResult", "MCPServer", "NotSent", "load_servers"]
