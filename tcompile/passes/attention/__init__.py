"""Finds attention in a graph, and rewrites it into launches that never store its scores."""
