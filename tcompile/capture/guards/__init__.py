"""Watches what a call reads, so that its Python can be skipped while that stays the same."""
