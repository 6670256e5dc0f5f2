"""`tensmith serve`: tasks and plain models over HTTP. docs/server.md is its manual."""
