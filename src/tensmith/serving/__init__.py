"""`tensmith serve`: tasks and plain models over HTTP. docs/serving.md is its manual."""
