"""Sequence parallelism: finds the values that can be sharded by token, and rewrites the graph."""
