"""Decides which of a forward's values are saved for its backward."""
