"""Tools from MCP servers."""

from outlast.toolsets.mcp.config import load_servers
from outlast.toolsets.mcp.messages import ErrorResult, NotSent
from outlast.toolsets.mcp.server import MCPServer

__all__ = ["ErrorResult", "MCPServer", "NotSent", "load_servers"]
