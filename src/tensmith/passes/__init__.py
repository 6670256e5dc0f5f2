"""Rewrites of the graph IR. Each is one function from a graph to an equivalent graph."""
