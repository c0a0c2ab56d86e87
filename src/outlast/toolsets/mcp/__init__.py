"""The tools of MCP servers, and the client that the proxy uses too."""
