"""Finds a loss over large logits, and rewrites it to take them a chunk of rows at a time."""
