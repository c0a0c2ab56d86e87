"""`outlast mcp-proxy`: a guard between an MCP client and an MCP server."""
