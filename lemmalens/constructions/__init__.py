"""Compiled and hand-written weights, and the limits that a mask puts on any weights."""
