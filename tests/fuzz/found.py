"""Shrunk programs that once failed."""

FOUND = {}
